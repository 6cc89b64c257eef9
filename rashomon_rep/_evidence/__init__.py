"""Class evidence from the pool, and the checks on a calibration set."""

from rashomon_rep._evidence.class_model import ClassModel
from rashomon_rep._evidence.estimator import EvidenceEstimator, HeldOutSet
from rashomon_rep._evidence.evidence import EvidenceBlock, PoolEvidence, Signals
from rashomon_rep._evidence.fusion import SignalFusion
from rashomon_rep._evidence.held_out import (
    MIN_ERROR_COUNT,
    check_same_models,
    is_error_count_implausible,
    report_pool_rows,
    sample_indices,
    warn_about_error_count,
)
from rashomon_rep._evidence.ood import OodModel
from rashomon_rep._evidence.pool_classes import LABEL_LOG_ODDS, PoolClasses
