"""Upgrades the records of format 1, so that the reader handles only the current format."""

from rashomon_rep.persistence._schema import Record, add_defaults

# By type, what format 2 added, with the manifest value that reproduces the results of format 1.
# These are literals, so that a later change of a default does not change an old file's results.
_ADDED_PARAMETERS: frozendict[str, Record] = frozendict(
    MultiViewEncoder={"cache_version": None},
    PretrainedEncoder={"cache_version": None},
    TorchEncoder={"cache_version": None},
)
_ADDED_FIELDS: frozendict[str, Record] = frozendict(
    DisagreementRegressor={"anchor_columns": None, "folded_width": None},
    AgreementTemperatureScaler={"smoothing": 0.0, "calls_predict": False},
    FailureDetector={"smoothing": 0.0, "calls_predict": False},
    DetectorEvidence={"max_distances": {"dict": []}},
)


def upgrade_record(record: Record) -> Record:
    """Return a format 1 record in format 2."""
    upgraded = add_defaults(record, _ADDED_PARAMETERS, _ADDED_FIELDS)
    if pool := record.get("fitted", {}).get("pool"):
        upgraded["fitted"]["pool"] = {name: view | {"columns": None} for name, view in pool.items()}
    return upgraded
