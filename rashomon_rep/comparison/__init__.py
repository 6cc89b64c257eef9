"""Choosing among encoders, and finding the queries that a change of encoder harms."""

from rashomon_rep.comparison.pairwise import compare_encoders
from rashomon_rep.comparison.ranking import rank_encoders
from rashomon_rep.comparison.result import EncoderComparison

__all__ = ["EncoderComparison", "compare_encoders", "rank_encoders"]
