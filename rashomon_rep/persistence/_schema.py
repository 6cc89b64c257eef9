"""The stored fields of each type, which the manual specifies for other programs.

Type and field names belong to the format: when a class or an attribute is renamed, map the stored
name to the new one here. Any change to what is stored needs a new ``FORMAT_VERSION``, a migration
for older files, and a sample file in the tests.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from rashomon_rep import agreement, calibration, detection, encoders, metrics, neighbors, regression
from rashomon_rep._evidence import ClassModel, OodModel, PoolEvidence, SignalFusion
from rashomon_rep.detection.calibration_rows import CalibrationRows
from rashomon_rep.detection.feedback import Feedback
from rashomon_rep.detection.selective_detector import SelectiveDetector
from rashomon_rep.selective import SelectiveClassifier
from rashomon_rep.selective.features import FeatureProjection
from rashomon_rep.selective.inputs import StoredInputs
from rashomon_rep.selective.reader import InputReader

# A JSON object of the manifest.
type Record = dict[str, Any]

FORMAT_NAME = "rashomon_rep"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
# Parsed JSON takes many times its size in memory. This is about two million class names.
MAX_MANIFEST_BYTES = 2**26


class Layout(NamedTuple):
    """How one class is stored, in addition to the parameters of its constructor."""

    cls: type
    # Each stored field, and the attribute that holds it once the object is fitted.
    fields: Mapping[str, str] = {}
    # Parameters that prediction does not use, and that are stored as None.
    dropped: tuple[str, ...] = ()


def _map_fields(names: str, **attributes: str) -> dict[str, str]:
    """Map each field in ``names`` to the attribute ``{field}_``, and the others as specified."""
    return {name: f"{name}_" for name in names.split()} | attributes


# scikit-learn sets this attribute only after a fit on a DataFrame.
OPTIONAL_FIELDS = ("feature_names_in",)

_SCORER = _map_fields("anchor view_names pairs n_samples_fit", pool="_pool")
_MATRIX_INPUT = _map_fields("n_features_in feature_names_in")
_CLASSIFIER_OUTPUT = _map_fields(
    "anchor classes column_classes output_columns smoothing calls_predict"
)
_DETECTOR = _CLASSIFIER_OUTPUT | _map_fields(
    "evidence fusion signal_names weights typical_terms threshold ood_prior ood_model class_model "
    "pool_ids calibration_rows feedback"
)

LAYOUTS = {
    "NeighborhoodAgreement": Layout(agreement.NeighborhoodAgreement, _SCORER),
    "LatentAgreementScorer": Layout(agreement.LatentAgreementScorer, _SCORER),
    "DisagreementRegressor": Layout(
        regression.DisagreementRegressor,
        _MATRIX_INPUT | _map_fields("anchor anchor_columns folded_width regressor"),
    ),
    "LandmarkRegressor": Layout(
        regression.LandmarkRegressor,
        _MATRIX_INPUT | _map_fields("weights target_offset target_scale"),
    ),
    "NeuralRegressor": Layout(
        regression.NeuralRegressor,
        _MATRIX_INPUT | _map_fields("architecture weights target_range validation_mae best_epoch"),
    ),
    "AgreementTemperatureScaler": Layout(
        calibration.AgreementTemperatureScaler,
        _CLASSIFIER_OUTPUT
        | _map_fields("agreement n_neighbors link score_range temperatures grid_results"),
        dropped=("reference",),
    ),
    "FailureDetector": Layout(detection.FailureDetector, _DETECTOR, dropped=("reference",)),
    "SelectiveDetector": Layout(
        SelectiveDetector, _DETECTOR | _map_fields("is_refined"), dropped=("reference",)
    ),
    "NeighborhoodCalibrator": Layout(
        calibration.NeighborhoodCalibrator,
        _CLASSIFIER_OUTPUT | _map_fields("evidence class_model"),
        dropped=("reference",),
    ),
    "ClassModel": Layout(ClassModel, _map_fields("probes weights")),
    "DetectorEvidence": Layout(
        PoolEvidence,
        _map_fields(
            "view_names columns shares noise rarity frequencies directions offsets corrections "
            "max_distances centers precisions",
            pool="_pool",
        ),
    ),
    "DetectorCalibrationRows": Layout(
        CalibrationRows,
        _map_fields(
            "rows logits columns targets is_fit_row neighbor_ids neighbor_distances "
            "scored_ids scores"
        ),
    ),
    "DetectorFeedback": Layout(
        Feedback,
        _map_fields(
            "rows labels columns positions pool_positions original_count next_position "
            "match_distances min_distances max_ratios"
        ),
    ),
    "DetectorFusion": Layout(SignalFusion, _map_fields("weights intercepts blend")),
    "DetectorOodModel": Layout(
        OodModel,
        _map_fields(
            "probes feature_means feature_scales weights lines corrections labeled_weights "
            "labeled_fraction"
        ),
    ),
    "SelectiveClassifier": Layout(
        SelectiveClassifier,
        _map_fields("reader detector pool_inputs"),
        dropped=("reference",),
    ),
    "InputReader": Layout(
        InputReader, _map_fields("output_kind classes has_estimator_view projection")
    ),
    "FeatureProjection": Layout(FeatureProjection, _map_fields("columns means projection offsets")),
    "StoredInputs": Layout(StoredInputs, _map_fields("content offsets")),
    "TemperatureScaling": Layout(metrics.TemperatureScaling, _map_fields("n_classes temperature")),
    "MaxLogitPNorm": Layout(metrics.MaxLogitPNorm, _map_fields("n_classes p")),
    "PrototypeScore": Layout(
        metrics.PrototypeScore, _map_fields("n_features_in classes prototypes")
    ),
    "TrustScore": Layout(
        metrics.TrustScore, _map_fields("n_features_in classes rows class_starts centre scale")
    ),
    "NearestNeighborScore": Layout(metrics.NearestNeighborScore, _map_fields("n_features_in rows")),
    "RelativeMahalanobisScore": Layout(
        metrics.RelativeMahalanobisScore,
        _map_fields("n_features_in classes mean class_means precision within_precision"),
    ),
    "NumpyBackend": Layout(neighbors.NumpyBackend),
    "TorchBackend": Layout(neighbors.TorchBackend),
    "FaissBackend": Layout(neighbors.FaissBackend),
    "EncoderSpec": Layout(encoders.EncoderSpec),
    "PretrainedEncoder": Layout(encoders.PretrainedEncoder),
    "TorchEncoder": Layout(encoders.TorchEncoder, dropped=("model", "preprocess")),
    "MultiViewEncoder": Layout(encoders.MultiViewEncoder, dropped=("client",)),
    "Pipeline": Layout(Pipeline, dropped=("memory",)),
    "FeatureUnion": Layout(FeatureUnion),
    "FrozenEstimator": Layout(FrozenEstimator),
}
TYPE_NAMES = {layout.cls: name for name, layout in LAYOUTS.items()}


def add_defaults(
    record: Record, parameters: Mapping[str, Record], fields: Mapping[str, Record]
) -> Record:
    """Return an older format's record with the ``parameters`` and ``fields`` of its type added."""
    upgraded = dict(record)
    for key, additions in (("parameters", parameters), ("fitted", fields)):
        if key in record:
            upgraded[key] = additions.get(record["type"], {}) | record[key]
    return upgraded


class OmittedPool:
    """A placeholder for the pool of a scorer that was used only to train a regressor."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueError(
            "This scorer's pool was not saved, because the regressor predicts without it. To fit "
            "or measure again, use set_params(agreement=FrozenEstimator(scorer))."
        )
