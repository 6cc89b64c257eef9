"""How far the neighborhoods of a sample agree between models."""

from rashomon_rep.agreement.scorers import LatentAgreementScorer, NeighborhoodAgreement
from rashomon_rep.neighbors.alignment import MisalignedViewsWarning

__all__ = ["LatentAgreementScorer", "MisalignedViewsWarning", "NeighborhoodAgreement"]
