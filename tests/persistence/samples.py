"""One small fitted estimator of every type, and its outputs.

``python -m tests.persistence.samples`` writes the sample files of the current format version.
Run it once for a new version. The files of a released version never change.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union

from rashomon_rep import (
    AgreementTemperatureScaler,
    DisagreementRegressor,
    FailureDetector,
    LatentAgreementScorer,
    NeighborhoodAgreement,
    NeighborhoodCalibrator,
    NeuralRegressor,
    SelectiveClassifier,
    Views,
    load,
    save,
)
from rashomon_rep.encoders import EncoderSpec, MultiViewEncoder, TorchEncoder
from rashomon_rep.metrics import (
    MaxLogitPNorm,
    NearestNeighborScore,
    PrototypeScore,
    RelativeMahalanobisScore,
    TemperatureScaling,
    TrustScore,
)
from rashomon_rep.neighbors import FaissBackend, NumpyBackend, TorchBackend
from rashomon_rep.persistence._schema import FORMAT_VERSION
from tests.encoders.cache_samples import IMAGES, make_image_encoder
from tests.persistence.files import read_manifest
from tests.synthetic import make_views

SAMPLE_DIRECTORY = Path(__file__).parent
CLASSES = np.array(["emu", "ant", "cat", "bee"])
METHODS = ("predict", "predict_proba", "transform", "score_samples", "get_feature_names_out")
TEXTS = [" ".join(str(row**power % 997) for power in range(1, 9)) for row in range(2, 262)]


def make_data():
    """Return the pool, the calibration set and new rows, each with its labels."""
    X, clusters = make_views(260, {"a": 6, "b": 8, "c": 5})
    noise = np.random.default_rng(0).normal(size=(260, 4))
    # The classifier predicts the third class for the last, which a detector learns to correct.
    X = X.assign(logits=3 * np.eye(4)[clusters.clip(max=2)] + 2 * noise)
    return [(X[rows], CLASSES[clusters[rows]]) for rows in np.split(np.arange(260), [80, 240])]


def make_small_network(architecture="residual_ffn"):
    return NeuralRegressor(architecture, hidden_size=8, epochs=2, random_state=0)


def fit_monitored_detector():
    """Return a detector with OOD rows, pool ids, max_risk and every kind of feedback."""
    (pool, _), (X, y), (new, labels) = make_data()
    ids = [f"row-{row}" for row in range(len(pool))]
    detector = FailureDetector(
        pool.assign(a=pd.DataFrame(pool["a"], index=ids)),
        classes=CLASSES,
        max_risk=0.3,
        ood_label="none",
    )
    detector.fit(X, np.where(np.arange(len(y)) < 12, "none", y))
    return detector.add_reference(new[:2]).add_reference(new[2:5], ["none", "owl", labels[4]])


def count_digits(text):
    return torch.tensor([1.0 + text.count(digit) for digit in "0123456789"])


def make_text_encoder():
    """Return a classifier that predicts which of the digits 1, 2 and 3 is the most frequent."""
    model = torch.nn.Linear(10, 3, bias=False)
    model.weight.data = torch.eye(10)[1:4] * torch.tensor([[1.0], [1.01], [1.02]])
    return TorchEncoder(model, count_digits, modality="text")


def fit_text_classifier():
    estimator = make_text_encoder()
    logits = estimator.transform(TEXTS)["logits"]
    y = (logits + np.random.default_rng(0).normal(0, 0.7, logits.shape)).argmax(axis=1)
    model = SelectiveClassifier(estimator, [], reference=TEXTS[:80], store_inputs=True)
    return model.fit(TEXTS[80:240], y[80:240]).add_reference(TEXTS[240:243], y[240:243])


def load_sample(path):
    """Load a sample of ``fit_samples``, with the code that a SelectiveClassifier needs."""
    encoder = make_text_encoder()
    records = read_manifest(path)["objects"]
    torch_models = [(encoder.model, encoder.preprocess) for r in records if "model" in r]
    estimator = np.array if any("external" in record for record in records) else None
    return load(path, torch_models=torch_models, estimator=estimator)


def fit_samples():
    (pool, pool_labels), (X, y), _ = make_data()
    scorer = NeighborhoodAgreement(5, backend=NumpyBackend("float32")).fit(pool)
    regressor = DisagreementRegressor(FrozenEstimator(scorer), random_state=0).fit(X)
    union = make_union(
        NeighborhoodAgreement(5, anchor=None, measure="jaccard", backend=TorchBackend("cpu")),
        LatentAgreementScorer(7, views=("c", "a"), backend=FaissBackend(device="cpu")),
        *(
            DisagreementRegressor(
                NeighborhoodAgreement(5), regressor=make_small_network(architecture)
            )
            for architecture in ("residual_ffn", "mlp", "transformer")
        ),
    )
    scaler = AgreementTemperatureScaler(reference=pool, classes=CLASSES)
    shipped = AgreementTemperatureScaler(FrozenEstimator(regressor), classes=CLASSES, link="direct")
    detector = FailureDetector(pool, reference_labels=pool_labels, classes=CLASSES)
    table_classifier = SelectiveClassifier(
        np.array, [], reference=pool["logits"], classes=CLASSES, refine_predictions=False
    )
    return {
        "scorer": scorer,
        "union": make_pipeline(union).fit(pool),
        "scaler": scaler.fit(X, y),
        "shipped_scaler": shipped.fit(X, y),
        "detector": detector.fit(X, y),
        "unlabelled_detector": FailureDetector(pool, classes=CLASSES).fit(X, y),
        "temperature_scaling": TemperatureScaling(classes=CLASSES).fit(X["logits"], y),
        "monitored_detector": fit_monitored_detector(),
        "calibrator": NeighborhoodCalibrator(pool, classes=CLASSES).fit(X, y),
        "table_classifier": table_classifier.fit(X["logits"], y),
        "text_classifier": fit_text_classifier(),
        "max_logit_p_norm": MaxLogitPNorm(2, classes=CLASSES).fit(X["logits"], y),
        "prototype_score": PrototypeScore().fit(pool["a"], pool_labels),
        "trust_score": TrustScore().fit(pool["a"], pool_labels),
        "nearest_neighbor_score": NearestNeighborScore(2).fit(pool["a"]),
        "relative_mahalanobis_score": RelativeMahalanobisScore().fit(pool["a"], pool_labels),
    }


def compute_outputs(estimator, X, labels):
    """Return the result of every prediction method, by name."""
    arguments = [X]
    if getattr(estimator, "store_inputs", False):
        arguments = [TEXTS[240:]]
    elif isinstance(estimator, TemperatureScaling | MaxLogitPNorm | SelectiveClassifier):
        arguments = [X["logits"]]
    elif isinstance(
        estimator, PrototypeScore | TrustScore | NearestNeighborScore | RelativeMahalanobisScore
    ):
        arguments = [X["a"], labels]
    outputs = {
        method: getattr(estimator, method)(*([] if method.startswith("get") else arguments))
        for method in METHODS
        if hasattr(estimator, method)
    }
    # Older files lack the calibration rows.
    if getattr(getattr(estimator, "detector_", estimator), "calibration_rows_", None) is not None:
        outputs |= estimator.diagnose_predictions(*arguments)
        outputs["estimate_performance"] = np.array(estimator.estimate_performance(*arguments))
    return outputs


def make_tiny_model():
    return torch.nn.Sequential(torch.nn.Linear(2, 2))


def write_sample_files():
    directory = SAMPLE_DIRECTORY / f"format_{FORMAT_VERSION}"
    directory.mkdir(exist_ok=True)
    X, labels = make_data()[2]
    expected = {}
    for name, estimator in fit_samples().items():
        save(estimator, directory / f"{name}.rashomon")
        for method, values in compute_outputs(estimator, X, labels).items():
            expected[f"{name}.{method}"] = np.array(values.tolist())
    model = make_tiny_model()
    members = {
        "own": TorchEncoder(model, None, head="0"),
        "other": EncoderSpec("hf:someone/model", "image", 8, revision="v1"),
    }
    save(MultiViewEncoder(members, batch_size=4), directory / "encoder.rashomon")
    probed = make_image_encoder()
    probed.transform(IMAGES)
    save(probed, directory / "probed_encoder.rashomon")
    np.savez(directory / "expected.npz", **expected)
    np.savez(
        directory / "inputs.npz", labels=labels, weight=model[0].weight.detach(), **dict(X.items())
    )


def read_inputs(directory):
    with np.load(directory / "inputs.npz") as arrays:
        X = Views({name: arrays[name] for name in ("a", "b", "c", "logits")})
        return X, arrays["labels"], arrays["weight"]


if __name__ == "__main__":
    write_sample_files()
