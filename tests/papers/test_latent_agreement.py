"""Paper 2's script, on a small data directory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from tests.synthetic import make_views

SCRIPT = Path(__file__).parents[2] / "examples/papers/latent_agreement.py"
POOL_SIZE = 150
TEST_SIZE = 300
CALIBRATION_SIZE = 100


def run_script(directory, *options):
    command = [
        sys.executable,
        SCRIPT,
        directory,
        directory / "out",
        f"--calibration={CALIBRATION_SIZE}",
    ]
    return subprocess.run([*command, "--runs=1", *options], capture_output=True, encoding="utf-8")


def read_table(path):
    lines = path.read_text(encoding="utf-8").splitlines()[2:]
    rows = (line.strip("| ").split(" | ") for line in lines)
    return {name: [cell.split(" ±")[0] for cell in cells] for name, *cells in rows}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(1)
    views, y = make_views(POOL_SIZE + TEST_SIZE, {"classifier": 6, "b": 24, "c": 5})
    arrays = dict(views.items())
    anchor = arrays["classifier"] = arrays["classifier"] + rng.normal(size=(len(y), 6))
    logits = LogisticRegression().fit(anchor[:POOL_SIZE], y[:POOL_SIZE]).decision_function(anchor)
    arrays |= {"logits": logits, "labels": y, "is_train": np.arange(len(y)) < POOL_SIZE}
    rows = np.arange(len(y) - 150, len(y))
    arrays |= {f"shifts/noise/{name}": views[name][rows] + rng.normal() for name in "bc"}
    arrays |= {"shifts/noise/labels": y[rows], "shifts/noise/rows": rows}
    (directory / "shifts/noise").mkdir(parents=True)
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    return directory


def test_every_table_and_figure_is_written(directory):
    result = run_script(directory, "--probe=c")
    assert result.returncode == 0, result.stderr
    figures = {"figure1", "figure3", "figure4", "figure6", "reliability", "risk_coverage"}
    assert {path.stem for path in directory.glob("out/*.png")} == figures
    tables = {path.stem: read_table(path) for path in directory.glob("out/*.md")}
    assert tables.keys() == {"table1", "table2", "table7", "table8", "models"}
    assert len(tables["table2"]["FailureDetector"]) == 2
    # Log-probabilities in place of the probe's logits would make these two the same.
    assert tables["table2"]["MaxLogit"] != tables["table2"]["MSP"]

    logits, y = (np.load(directory / f"{name}.npy")[POOL_SIZE:] for name in ("logits", "labels"))
    is_scored = np.ones(TEST_SIZE, bool)
    is_scored[np.random.default_rng(0).choice(TEST_SIZE, CALIBRATION_SIZE, False)] = False
    msp_auroc = 100 * roc_auc_score(
        logits[is_scored].argmax(1) == y[is_scored], softmax(logits[is_scored], 1).max(1)
    )
    assert tables["table1"]["MSP"] == tables["table8"]["MSP"] == [f"{msp_auroc:.2f}"]
    # The ablations' shared search must reproduce the scaler's result.
    single_auroc = tables["table1"]["Agreement, single"][0]
    assert single_auroc == tables["table7"][str(POOL_SIZE)][0] == tables["table8"]["ndcg"][0]
    assert float(tables["models"]["b"][1]) == pytest.approx(
        float(single_auroc) - msp_auroc, abs=0.011
    )


def test_shifts_without_logits_require_the_probe_option(directory):
    result = run_script(directory)
    assert result.returncode == 1
    assert "--probe" in result.stderr
