"""Failure flags for a fitted classifier."""

from rashomon_rep.detection.detector import FailureDetector
from rashomon_rep.detection.performance import PerformanceEstimate

__all__ = ["FailureDetector", "PerformanceEstimate"]
