"""A classifier of raw inputs that corrects, flags and monitors another one."""

from rashomon_rep.selective.classifier import SelectiveClassifier
from rashomon_rep.selective.function import EstimatorCallError

__all__ = ["EstimatorCallError", "SelectiveClassifier"]
