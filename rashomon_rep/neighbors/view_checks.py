"""Checks for numeric views whose cosine distances would be meaningless."""

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._utils import (
    drop_unused_columns,
    is_dask,
    normalize_rows,
    to_real_numbers,
    warn_caller,
)
from rashomon_rep.views import Views, get_source

_SAMPLE_ROWS = 128
_MIN_ROWS = 20
_MAX_DOMINANT_COLUMNS = 4
_DOMINANT_FRACTION = 0.99
# Below this total variance of unit rows, the search rounds most distances to ties.
_MIN_VARIANCE = 1e-8
_MIN_STANDARD_ERRORS = 6


def check_view_values(X: Views, name: str) -> None:
    """Raise for packed bits. Warn if a few columns or an offset determine the rows' direction."""
    if len(X) < _MIN_ROWS:
        return
    rows = np.arange(min(len(X), _SAMPLE_ROWS))
    # Evenly spaced rows would compute every chunk of a Dask array.
    if not is_dask(get_source(X, name)[0]):
        rows = rows * len(X) // len(rows)
    used, (sample,) = drop_unused_columns(X[rows][name])
    values = to_real_numbers(sample, name)
    columns = np.arange(X.shape_of(name)[1])[used]
    if _is_bit_packed(values):
        raise ValueError(
            f"View {name!r} looks like a binary embedding with 8 bits packed into each byte. Pass "
            "2.0 * np.unpackbits(array.view(np.uint8), axis=1) - 1, or array.astype(np.float32) if "
            "each byte is one number."
        )
    # Invalid rows are reported where the whole view is read, with their true row numbers.
    values = values[np.isfinite(values).all(axis=1) & values.any(axis=1)]
    if len(values) >= _MIN_ROWS and (cause := _describe_scale_problem(values, columns)):
        warn_caller(
            f"In view {name!r}, {cause}, so cosine distance ignores the rest of each row. Drop "
            "columns such as ids and timestamps, or standardize the view with StandardScaler."
        )


def _describe_scale_problem(values: NDArray[np.number], columns: NDArray[np.intp]) -> str | None:
    unit = normalize_rows(values, "sample").astype(np.float64)
    largest = np.argsort(-np.square(unit).sum(axis=0))
    largest = largest[: min(_MAX_DOMINANT_COLUMNS, values.any(axis=0).sum() // 4)]
    fractions = np.median(np.square(unit[:, largest]).cumsum(axis=1), axis=0)
    if (fractions > _DOMINANT_FRACTION).any():
        dominant = columns[largest[: 1 + np.argmax(fractions > _DOMINANT_FRACTION)]]
        return (
            f"the columns {sorted(dominant.tolist())} hold over {_DOMINANT_FRACTION:.0%} of a "
            "typical row's squared length"
        )
    if unit.var(axis=0).sum() < _MIN_VARIANCE and (values != values[0]).any():
        return "all rows share an offset that is far larger than their differences"
    return None


def _is_bit_packed(values: NDArray[np.number]) -> bool:
    """Whether low and high bits give correlated similarities. Quantized low bits are noise."""
    if values.dtype not in (np.uint8, np.int8):
        return False
    distinct = np.unique(values, axis=0).view(np.uint8)
    bits = np.unpackbits(distinct[:, :, None], axis=2).astype(np.float32)
    # Counts, flags and images with a plain background use their bits unevenly.
    if len(bits) < _MIN_ROWS or np.abs(bits.mean(axis=(0, 1)) - 0.5).max() > 0.15:
        return False
    bits -= bits.mean(axis=0)
    pairs = np.triu_indices(len(bits), 1)
    high, low = (
        np.tensordot(b, b, ([1, 2], [1, 2]))[pairs] for b in (bits[..., :4], bits[..., 6:])
    )
    high, low = high - high.mean(), low - low.mean()
    standard_error = np.linalg.norm(high) * np.linalg.norm(low) / len(high) ** 0.5
    # Small signed integers also correlate, but their high bits only repeat the sign.
    is_sign_extended = np.mean((distinct >> 6 & 1) == (distinct >> 5 & 1)) > 0.75
    return bool(high @ low > _MIN_STANDARD_ERRORS * standard_error and not is_sign_extended)
