"""Save fitted estimators in a versioned format whose loading runs no code from the file."""

from rashomon_rep.persistence._archive import SavedFileError
from rashomon_rep.persistence._loading import load
from rashomon_rep.persistence._saving import save

__all__ = ["SavedFileError", "load", "save"]
