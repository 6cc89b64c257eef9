import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import pearsonr

from rashomon_rep import DisagreementRegressor, NeighborhoodAgreement, NeuralRegressor
from tests.synthetic import make_views

SCRIPT = Path(__file__).parents[2] / "examples/papers/rashomon_representation.py"
NAMES = ["a", r"$b^$", "_c_", "[d](x)"]
X, LABELS = make_views(300, dict.fromkeys(NAMES, 12))


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("embeddings")
    blurred = {name: X[name][220:] + X[name][:80] / 3 for name in NAMES[:3]}
    files = {
        ".": {**dict(X.items()), "labels": LABELS, "is_train": np.arange(300) < 150},
        "shifts/blur": {**blurred, "labels": LABELS[220:], "rows": np.arange(220, 300)},
        "shifts/other_classes": {**blurred, "labels": np.tile(["x", "y"], 40)},
        "shifts/partial": {"a": blurred["a"], "labels": LABELS[220:]},
    }
    files["."]["logits"] = X["a"][:, :4]
    for subdirectory, arrays in files.items():
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            np.save(directory / subdirectory / f"{name}.npy", array)
    options = "--neighbors 10 --hidden-size 8 --epochs 2 --validation-rows 30 --backends numpy"
    command = [
        sys.executable,
        SCRIPT,
        directory,
        directory / "out",
        "--views",
        *NAMES,
        *options.split(),
    ]
    subprocess.run(command, check=True)
    return directory / "out"


def read_table_rows(path):
    return [line[2:-2].split(" | ") for line in path.read_text("utf-8").splitlines()[2:]]


def test_every_experiment_writes_its_rows(output_directory):
    assert {path.stem: len(read_table_rows(path)) for path in output_directory.glob("*.md")} == {
        "table1_anchors": 4,
        "table2a_composition": 3,
        "table2b_size": 3,
        "table3_4_shift": 3,
        "table5_architectures": 3,
        "table6_cost": 3,
        "table7_risk": 4,
        "figure5_leave_anchor_out": 2,
        "figure6_reference_size": 3,
    }
    assert not any("n/a" in path.read_text("utf-8") for path in output_directory.glob("*.md"))
    assert len(list(output_directory.glob("*.png"))) == 4


def test_view_names_are_escaped_in_markdown(output_directory):
    anchors = [row[0] for row in read_table_rows(output_directory / "table1_anchors.md")]
    assert anchors == ["a", r"\$b^\$", r"\_c\_", r"\[d\](x)"]


def test_shared_search_matches_the_estimator_fitted_on_views(output_directory):
    scorer = NeighborhoodAgreement(10, anchor=None, views=NAMES[1:])
    network = NeuralRegressor(hidden_size=8, epochs=2)
    model = DisagreementRegressor(scorer, regressor=network, anchor="a", random_state=0)
    predicted = model.fit(X[:150], X_val=X[150:180]).score_samples(X[180:])
    expected_r = pearsonr(predicted, scorer.fit(X[:150]).score_samples(X[180:])).statistic
    reported = dict(read_table_rows(output_directory / "figure5_leave_anchor_out.md"))[
        "Without the anchor"
    ]
    assert float(reported) == pytest.approx(expected_r, abs=1e-3)
