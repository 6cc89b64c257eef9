"""Upgrades the records of format 2, so that the reader handles only the current format."""

from rashomon_rep.persistence._schema import Record, add_defaults

# By type, what format 3 added, with the manifest value that reproduces the results of format 2.
# These are literals, so that a later change of a default does not change an old file's results.
_ADDED_PARAMETERS: frozendict[str, Record] = frozendict(
    MultiViewEncoder={"prompt": None},
    FailureDetector={"rejection_rate": None, "ood_prior": 0.0, "ood_label": None},
)
_ADDED_FIELDS: frozendict[str, Record] = frozendict(
    FailureDetector={
        "ood_prior": 0.0,
        "ood_model": None,
        "class_model": None,
        "pool_ids": None,
        "calibration_rows": None,
        "feedback": None,
    },
    DetectorEvidence={"centers": {"dict": []}, "precisions": {"dict": []}},
)


def upgrade_record(record: Record) -> Record:
    """Return a format 2 record in format 3."""
    return add_defaults(record, _ADDED_PARAMETERS, _ADDED_FIELDS)
