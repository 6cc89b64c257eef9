"""Checks that the sizes in a loaded object agree. Kernels index these arrays unchecked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.persistence import _schema as schema
from rashomon_rep.selective.outputs import OUTPUT_KINDS
from rashomon_rep.selective.reader import ESTIMATOR_VIEW


@dataclass(frozen=True)
class _ByView:
    """A dict whose keys are views of the pool. The axis ``width`` is that of the key's view."""

    axes: str | tuple[str, ...]


# The names or literal lengths of an array's axes, or of those of each array in a tuple.
type _Axes = str | tuple[str, ...] | _ByView

_PROBES = _ByView(("classes width", "classes"))
_CLASSIFIER = frozendict(classes="classes", column_classes="classes")
_DETECTOR = _CLASSIFIER | {"pool_ids": "positions", "weights": "signals", "signal_names": "signals"}

# By type, the axes of fitted arrays. Axes with the same name must have the same length, in an
# object and in its components. A name with a leading underscore applies only within one tuple.
_AXES: frozendict[str, Mapping[str, _Axes]] = frozendict(
    FailureDetector=_DETECTOR,
    SelectiveDetector=_DETECTOR,
    NeighborhoodCalibrator=_CLASSIFIER,
    DetectorEvidence={
        "columns": "pool_rows row_classes",
        "shares": "pool_rows row_classes",
        "noise": "pool_rows",
        "rarity": "classes",
        "frequencies": "classes",
        "directions": _ByView("classes width"),
        "offsets": _ByView("classes"),
        "corrections": _ByView(("_centers width", "classes _centers", "")),
        "centers": _ByView("width"),
        "precisions": _ByView("width width"),
    },
    ClassModel={"probes": _PROBES, "weights": "class_signals"},
    DetectorOodModel={
        "probes": _PROBES,
        "feature_means": "ood_features",
        "feature_scales": "ood_features",
        "weights": "ood_features",
        "lines": "2 2",
        "corrections": _ByView(("_centers width", "1 _centers", "")),
        "labeled_weights": "labeled_features",
    },
    DetectorCalibrationRows={
        "rows": _ByView("calibration_rows width"),
        "logits": "calibration_rows classes",
        "columns": "calibration_rows",
        "targets": "calibration_rows",
        "is_fit_row": "calibration_rows",
        "neighbor_ids": "calibration_rows views neighbors",
        "scored_ids": "calibration_rows views neighbors",
        "neighbor_distances": "calibration_rows views neighbors",
    },
    DetectorFeedback={
        "rows": _ByView("labeled_rows width"),
        "labels": "labeled_rows",
        "columns": "labeled_rows",
        "positions": "labeled_rows",
        "pool_positions": "appended_rows",
        "match_distances": "views",
        "min_distances": "views",
        "max_ratios": "2",
    },
    InputReader={"classes": "classes"},
    FeatureProjection={
        "means": "features",
        "projection": "features projected_width",
        "offsets": "projected_width",
    },
    StoredInputs={"content": "bytes"},
    PrototypeScore={"classes": "classes", "prototypes": "classes width"},
    NearestNeighborScore={"rows": "rows width"},
    RelativeMahalanobisScore={
        "classes": "classes",
        "mean": "width",
        "class_means": "classes width",
        "precision": "width width",
        "within_precision": "width width",
    },
    TrustScore={"rows": "rows width", "centre": "width"},
)
# The integer fields that store the length of an axis.
_LENGTHS = frozendict(n_samples_fit="pool_rows", n_features_in="width", next_position="positions")
# By type, the arrays of indices: their minimum, and the axis that they index.
_INDICES = frozendict(
    DetectorEvidence={"columns": (0, "classes")},
    DetectorCalibrationRows={
        "columns": (0, "classes"),
        "targets": (-1, "classes"),
        "neighbor_ids": (0, "pool_rows"),
        "scored_ids": (0, "pool_rows"),
    },
    DetectorFeedback={
        "columns": (-1, "classes"),
        "positions": (0, "positions"),
        "pool_positions": (0, "positions"),
    },
)
# The fields that hold a component of an object, and its type. The pool's owner comes first.
_COMPONENTS = frozendict(
    detector="SelectiveDetector",
    evidence="DetectorEvidence",
    class_model="ClassModel",
    ood_model="DetectorOodModel",
    calibration_rows="DetectorCalibrationRows",
    feedback="DetectorFeedback",
    reader="InputReader",
    pool_inputs="StoredInputs",
)
_NULLABLE = frozenset(
    [
        "pool_ids",
        "precisions",
        "labeled_weights",
        "class_model",
        "ood_model",
        "calibration_rows",
        "feedback",
        "pool_inputs",
    ]
)
# The second axis of the fields of RowScores that have one.
_SCORE_COLUMNS = frozendict(terms="1", distances="views")
# The number of weights is a constant plus a multiple of the number of views.
_WEIGHT_COUNTS = frozendict(class_signals=(3, 6), ood_features=(0, 4), labeled_features=(2, 5))


def check_shapes(type_name: str, fields: schema.Record) -> None:
    """Raise ``ValueError`` if the fitted ``fields`` of one object contradict each other."""
    # These components depend on the pool, so their owner checks them.
    if type_name not in _COMPONENTS.values() or type_name in (
        "SelectiveDetector",
        "DetectorEvidence",
    ):
        _ShapeChecker().check_object(type_name, fields)


class _ShapeChecker:
    def __init__(self) -> None:
        self.lengths: dict[str, int] = {}
        self.widths: Mapping[str, int] = {}

    def check_object(self, type_name: str, fields: schema.Record) -> None:
        pool = fields.get("pool")
        if pool is not None and not isinstance(pool, schema.OmittedPool):
            self._check_pool(pool, fields["view_names"])
        for field, component_type in _COMPONENTS.items():
            if field in fields:
                self._check_component(field, component_type, fields[field])
        if "feedback" in fields and fields["feedback"] is None:
            self._check_shape("the pool", "positions", (self.lengths["pool_rows"],))
        for field in _LENGTHS.keys() & fields.keys():
            self._check_shape(f"{field} of a {type_name}", _LENGTHS[field], (fields[field],))
        for field, axes in _AXES.get(type_name, {}).items():
            self._check_field(f"{field} of a {type_name}", axes, fields[field], field in _NULLABLE)
        for field, (minimum, axis) in _INDICES.get(type_name, {}).items():
            _check_indices(f"{field} of a {type_name}", fields[field], minimum, self.lengths[axis])
        self._check_other_constraints(type_name, fields)

    def _check_pool(self, pool: Any, view_names: list[str]) -> None:
        for name, index in pool.indexes.items():
            self._check_shape(f"the length of view {name!r}", "pool_rows", (len(index),))
        if set(view_names) != pool.indexes.keys():
            raise ValueError(
                f"view_names must be the pool's {list(pool.indexes)}, got {view_names}"
            )
        self.widths = pool.widths
        self.lengths["views"] = view_count = len(view_names)
        for axis, (constant, factor) in _WEIGHT_COUNTS.items():
            self.lengths[axis] = constant + factor * view_count

    def _check_component(self, field: str, type_name: str, component: object) -> None:
        if component is None and field in _NULLABLE:
            return
        layout = schema.LAYOUTS[type_name]
        if type(component) is not layout.cls:
            raise ValueError(f"{field} must be a {type_name}, got {type(component).__name__}")
        fields = {name: getattr(component, attribute) for name, attribute in layout.fields.items()}
        self.check_object(type_name, fields)

    def _check_field(self, name: str, axes: _Axes, value: Any, is_nullable: bool) -> None:
        if value is None and is_nullable:
            return
        if isinstance(axes, _ByView):
            if not value.keys() <= self.widths.keys():
                raise ValueError(
                    f"{name} must have views of {list(self.widths)}, got {list(value)}"
                )
            for view, item in value.items():
                self.lengths["width"] = self.widths[view]
                self._check_field(f"view {view!r} in {name}", axes.axes, item, is_nullable)
        elif isinstance(axes, tuple):
            for item_axes, item in zip(axes, value, strict=True):
                self._check_shape(name, item_axes, np.shape(item))
            self.lengths = {axis: size for axis, size in self.lengths.items() if axis[0] != "_"}
        else:
            self._check_shape(name, axes, np.shape(value))

    def _check_shape(self, name: str, axes: str, shape: tuple[int, ...]) -> None:
        expected = tuple(
            int(axis) if axis.isdigit() else self.lengths.setdefault(axis, size)
            for axis, size in zip(axes.split(), shape, strict=False)
        )
        if len(shape) != len(axes.split()) or shape != expected:
            raise ValueError(f"{name} must have the axes ({axes}) of {self.lengths}, got {shape}")

    def _check_other_constraints(self, type_name: str, fields: schema.Record) -> None:
        # The other arrays of these types index the views by position.
        has_views = type_name in ("DetectorCalibrationRows", "DetectorFeedback")
        if has_views and list(fields["rows"]) != list(self.widths):
            raise ValueError(f"rows must have the views {list(self.widths)}, in that order")
        if type_name == "DetectorCalibrationRows":
            for name in RowScores._fields:
                axes = f"calibration_rows {_SCORE_COLUMNS.get(name, '')}"
                self._check_shape(f"scores[{name!r}]", axes, fields["scores"][name].shape)
            _check_indices("predicted", fields["scores"]["predicted"], 0, self.lengths["classes"])
        if type_name == "DetectorFeedback":
            row_count = fields["original_count"] + self.lengths["appended_rows"]
            self._check_shape("original_count plus pool_positions", "pool_rows", (row_count,))
        if type_name == "InputReader":
            if (kind := fields["output_kind"]) not in OUTPUT_KINDS:
                raise ValueError(f"output_kind must be one of {OUTPUT_KINDS}, got {kind!r}")
            if fields["projection"] is not None:
                self.lengths["projected_width"] = self.widths[ESTIMATOR_VIEW]
                self._check_component("projection", "FeatureProjection", fields["projection"])
        if type_name == "StoredInputs":
            _check_partition(
                "offsets", fields["offsets"], self.lengths["positions"], self.lengths["bytes"], 0
            )
        if type_name == "TrustScore":
            _check_partition(
                "class_starts",
                fields["class_starts"],
                len(fields["classes"]),
                self.lengths["rows"],
                1,
            )


def _check_indices(name: str, indices: np.ndarray, minimum: int, length: int) -> None:
    if indices.dtype.kind != "i" or ((indices < minimum) | (indices >= length)).any():
        raise ValueError(f"{name} must be integers from {minimum} to {length - 1}")


def _check_partition(name: str, starts: np.ndarray, count: int, total: int, min_size: int) -> None:
    has_ends = starts.shape == (count + 1,) and (starts[0], starts[-1]) == (0, total)
    if not has_ends or starts.dtype.kind != "i" or (np.diff(starts) < min_size).any():
        raise ValueError(
            f"{name} must partition {total} items into {count} components, got {starts}"
        )
