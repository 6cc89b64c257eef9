"""Can I trust this model on this input? Neighborhood agreement between embedding models."""

from rashomon_rep._utils import config_context, get_config, set_config
from rashomon_rep.agreement import LatentAgreementScorer, NeighborhoodAgreement
from rashomon_rep.calibration import AgreementTemperatureScaler, NeighborhoodCalibrator
from rashomon_rep.comparison import EncoderComparison, compare_encoders, rank_encoders
from rashomon_rep.detection import FailureDetector
from rashomon_rep.persistence import SavedFileError, load, save
from rashomon_rep.regression import DisagreementRegressor, NeuralRegressor
from rashomon_rep.selective import EstimatorCallError, SelectiveClassifier
from rashomon_rep.views import Views

__version__ = "0.2.0"

__all__ = [
    "AgreementTemperatureScaler",
    "DisagreementRegressor",
    "EncoderComparison",
    "EstimatorCallError",
    "FailureDetector",
    "LatentAgreementScorer",
    "NeighborhoodAgreement",
    "NeighborhoodCalibrator",
    "NeuralRegressor",
    "SavedFileError",
    "SelectiveClassifier",
    "Views",
    "compare_encoders",
    "config_context",
    "get_config",
    "load",
    "rank_encoders",
    "save",
    "set_config",
]
