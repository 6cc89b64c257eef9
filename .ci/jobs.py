"""Smoke tests of the core install and of each extra, which check-installs runs."""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import rashomon_rep as rr
from rashomon_rep import encoders, neighbors, plot

PIXELS, LABELS = load_digits(return_X_y=True)
VIEWS = rr.Views(top=PIXELS[:, :24], whole=PIXELS, smooth=PIXELS + np.roll(PIXELS, 1, axis=1))
POOL, CALIBRATION, NEW = slice(900), slice(900, 1400), slice(1400, None)


def check_core() -> None:
    assert "site-packages" in Path(rr.__file__).parts
    assert files(rr).joinpath("py.typed").is_file()
    classifier = LogisticRegression(max_iter=5000).fit(VIEWS[POOL]["top"], LABELS[POOL])
    uncalibrated_loss = log_loss(LABELS[NEW], classifier.predict_proba(VIEWS[NEW]["top"]))
    options = {"reference": VIEWS[POOL], "estimator": FrozenEstimator(classifier)}
    for agreement in (None, rr.DisagreementRegressor(random_state=0)):
        scaler = rr.AgreementTemperatureScaler(agreement, **options)
        scaler.fit(VIEWS[CALIBRATION], LABELS[CALIBRATION])
        with tempfile.TemporaryDirectory() as directory:
            rr.save(scaler, Path(directory, "scaler"))
            proba = rr.load(Path(directory, "scaler")).predict_proba(VIEWS[NEW])
        assert log_loss(LABELS[NEW], proba) < uncalibrated_loss
    detector = rr.FailureDetector(**options).fit(VIEWS[CALIBRATION], LABELS[CALIBRATION])
    assert detector.score(VIEWS[NEW], LABELS[NEW]) > 0.75
    model = rr.SelectiveClassifier(classifier, [], reference=VIEWS[POOL]["top"])
    model.fit(VIEWS[CALIBRATION]["top"], LABELS[CALIBRATION])
    assert model.estimate_performance(VIEWS[NEW]["top"]).accuracy > 0.5
    assert rr.rank_encoders(VIEWS, LABELS)["view"][-1] == "top"
    comparison = rr.compare_encoders(
        VIEWS, baseline="whole", candidate="top", reference_labels=LABELS
    )
    assert comparison.summary["precision_delta_high"] < 0


def assert_same_scores(backend: str | neighbors.Backend) -> None:
    scorer = rr.NeighborhoodAgreement(backend=backend)
    assert np.array_equal(
        scorer.fit_transform(VIEWS), rr.NeighborhoodAgreement().fit_transform(VIEWS)
    )


def check_plots() -> None:
    scorer = rr.NeighborhoodAgreement(anchor=None).fit(VIEWS[POOL])
    display = plot.AgreementMatrixDisplay.from_estimator(scorer, VIEWS[NEW])
    display.figure_.savefig("matrix.png")


def check_faiss() -> None:
    assert_same_scores("faiss")


def check_dask() -> None:
    # Without the extra, a user has no client to pass.
    try:
        from distributed import Client
    except ModuleNotFoundError:
        assert_same_scores(neighbors.DaskBackend())
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        assert_same_scores(neighbors.DaskBackend(client))


def check_text() -> None:
    models = ["sentence-transformers:sentence-transformers/all-MiniLM-L6-v2"]
    X = encoders.MultiViewEncoder(models).transform(["a cat", "a kitten", "tax law"])[models[0]]
    assert X[0] @ X[1] > X[0] @ X[2]


def check_vision() -> None:
    images = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    X = encoders.MultiViewEncoder(["resnet18", "dinov2-small"]).transform(images)
    assert (X.shape_of("resnet18"), X.shape_of("dinov2-small")) == ((2, 512), (2, 384))
    # open_clip's models are too large to download, so only the import is checked.
    import open_clip  # noqa: F401


if __name__ == "__main__":
    checks = (check_core, check_plots, check_faiss, check_dask, check_text, check_vision)
    {check.__name__: check for check in checks}[f"check_{sys.argv[1]}"]()
