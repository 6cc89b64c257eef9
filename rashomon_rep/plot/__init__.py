"""Figures, as scikit-learn Display classes. Matplotlib is imported when the first is drawn."""

from rashomon_rep.plot.accuracy import AccuracyByAgreementDisplay
from rashomon_rep.plot.comparison import EncoderComparisonDisplay
from rashomon_rep.plot.gallery import NeighborGalleryDisplay
from rashomon_rep.plot.matrix import AgreementMatrixDisplay
from rashomon_rep.plot.performance import PerformanceDisplay
from rashomon_rep.plot.predicted import PredictedAgreementDisplay
from rashomon_rep.plot.reliability import ReliabilityDisplay
from rashomon_rep.plot.risk_coverage import RiskCoverageDisplay

__all__ = [
    "AccuracyByAgreementDisplay",
    "AgreementMatrixDisplay",
    "EncoderComparisonDisplay",
    "NeighborGalleryDisplay",
    "PerformanceDisplay",
    "PredictedAgreementDisplay",
    "ReliabilityDisplay",
    "RiskCoverageDisplay",
]
