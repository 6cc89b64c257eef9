"""Metrics for failure detection and calibration, and the baseline scores to compare with.

A confidence is any score that is higher where the classifier is more likely to be correct.
"""

from rashomon_rep.metrics.baselines.embeddings import (
    NearestNeighborScore,
    PrototypeScore,
    RelativeMahalanobisScore,
    TrustScore,
)
from rashomon_rep.metrics.baselines.logits import (
    MaxLogitPNorm,
    TemperatureScaling,
    max_logit,
    max_softmax,
    negative_energy,
    negative_entropy,
    softmax_log_odds,
)
from rashomon_rep.metrics.calibration_error import (
    brier_risk,
    expected_calibration_error,
    reliability_curve,
)
from rashomon_rep.metrics.comparison import ScoreComparison, compare_scores
from rashomon_rep.metrics.ranking import (
    augrc,
    aurc,
    failure_aupr,
    failure_auroc,
    fpr_at_tpr,
    risk_coverage_curve,
)
from rashomon_rep.metrics.scorers import failure_scorer

__all__ = [
    "MaxLogitPNorm",
    "NearestNeighborScore",
    "PrototypeScore",
    "RelativeMahalanobisScore",
    "ScoreComparison",
    "TemperatureScaling",
    "TrustScore",
    "augrc",
    "aurc",
    "brier_risk",
    "compare_scores",
    "expected_calibration_error",
    "failure_aupr",
    "failure_auroc",
    "failure_scorer",
    "fpr_at_tpr",
    "max_logit",
    "max_softmax",
    "negative_energy",
    "negative_entropy",
    "reliability_curve",
    "risk_coverage_curve",
    "softmax_log_odds",
]
