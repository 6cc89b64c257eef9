"""Calls a user's function in batches, checks its outputs, and retains them after a failure."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import joblib
import numpy as np

from rashomon_rep._classifier import LabelArray
from rashomon_rep._utils import is_tensor, to_numpy, track_progress
from rashomon_rep.selective.outputs import EstimatorOutput, infer_output_kind, stack_outputs

type EstimatorFunction = Callable[[list[object]], object]

_MAX_LISTED_ROWS = 10
_KIND_DESCRIPTIONS = frozendict(
    logits="logits, without NaN or +inf", proba="probabilities, which lie in [0, 1] and sum to 1"
)


class EstimatorCallError(ValueError):
    """The function that is a ``SelectiveClassifier``'s estimator raised, or returned bad output.

    Attributes
    ----------
    rows : list of int
        The positions of the inputs that failed.
    finished : dict
        The function's output for each position that succeeded.
    """

    rows: list[int]
    finished: dict[int, object]


@dataclass
class RetainedOutputs:
    """The outputs of failed jobs, by the hash of their input. Each is used in one later job."""

    function: EstimatorFunction
    by_input: dict[str, object] = field(default_factory=dict)


@dataclass
class FunctionJob:
    """The calls of a function during one method call of a ``SelectiveClassifier``."""

    retained: RetainedOutputs
    batch_size: int
    # The inputs of each `compute_output`, and the valid outputs so far, by position.
    _progress: list[tuple[list[object], dict[int, object]]] = field(default_factory=list)
    _reused_keys: list[str] = field(default_factory=list)

    @contextmanager
    def retain_outputs(self) -> Iterator[None]:
        """Retain the job's outputs if the block raises, and release those it reused otherwise."""
        try:
            yield
        except BaseException as error:
            for inputs, finished in self._progress:
                self.retained.by_input |= {_hash_input(inputs[r]): finished[r] for r in finished}
            if count := sum(len(finished) for _, finished in self._progress):
                error.add_note(
                    f"This model retains the estimator's outputs for {count} inputs, and will use "
                    "them in its next call on those inputs. A clone does not."
                )
            raise
        for key in self._reused_keys:
            self.retained.by_input.pop(key, None)

    def compute_output(
        self, inputs: list[object], name: str, kind: str | None, classes: LabelArray | None
    ) -> EstimatorOutput:
        """Return the function's output. ``kind`` and ``classes`` are None until they are known."""
        finished = self._find_retained_outputs(inputs)
        self._progress.append((inputs, finished))

        def make_error(rows: Sequence[int], problem: str) -> EstimatorCallError:
            error = EstimatorCallError(f"On {_format_rows(rows)} of {name}, estimator {problem}.")
            error.rows = list(rows)
            error.finished = dict(sorted(finished.items()))
            return error

        pending_rows = [row for row in range(len(inputs)) if row not in finished]
        with track_progress(len(pending_rows), "Classifying") as advance_progress:
            for rows in itertools.batched(pending_rows, self.batch_size):  # noqa: B911
                try:
                    result = self.retained.function([inputs[row] for row in rows])
                    if isinstance(result, Iterator):
                        result = list(result)
                except Exception as error:  # The user's function may raise any type.
                    raise make_error(rows, f"raised {error!r}") from error
                try:
                    outputs = dict(
                        zip(rows, _split_result(result, len(rows), classes), strict=True)
                    )
                except ValueError as error:
                    raise make_error(rows, str(error)) from None
                shape = _get_expected_shape(finished or outputs, kind, classes)
                invalid = {row: out for row, out in outputs.items() if _get_shape(out) != shape}
                finished.update({row: outputs[row] for row in rows if row not in invalid})
                if invalid:
                    expected = f"{shape[0]} numbers" if shape else "one label or number"
                    example = next(iter(invalid.values()))
                    problem = f"must return {expected} for each input, got {_describe(example)}"
                    raise make_error(list(invalid), problem)
                advance_progress(len(rows))

        ordered = [finished[row] for row in range(len(inputs))]
        kind = kind or infer_output_kind(ordered)
        try:
            return stack_outputs(ordered, kind)
        except ValueError:
            invalid_rows = [row for row, value in enumerate(ordered) if not _is_valid(value, kind)]
        for row in invalid_rows:
            del finished[row]
            self.retained.by_input.pop(_hash_input(inputs[row]), None)
        example = ordered[invalid_rows[0]]
        raise make_error(
            invalid_rows, f"must return {_KIND_DESCRIPTIONS[kind]}, got {_describe(example)}"
        )

    def _find_retained_outputs(self, inputs: list[object]) -> dict[int, object]:
        # Hashing is needed only after a failure. Another thread may release outputs.
        if not (retained := self.retained.by_input.copy()):
            return {}
        keys = {row: key for row, key in enumerate(map(_hash_input, inputs)) if key in retained}
        self._reused_keys += keys.values()
        return {row: retained[key] for row, key in keys.items()}


def _hash_input(item: object) -> str:
    return joblib.hash(item)


def _split_result(result: object, row_count: int, classes: LabelArray | None) -> list[object]:
    """Return one output per input: a Python scalar, a float array, or an invalid object."""
    if hasattr(result, "columns") and classes is not None:
        names = list(map(str, result.columns))
        expected_names = list(map(str, classes.tolist()))
        if sorted(names) == sorted(expected_names) and not hasattr(result.columns, "step"):
            result = to_numpy(result)[:, list(map(names.index, expected_names))]
    if hasattr(result, "__array__"):
        result = to_numpy(result)[()]
    if isinstance(result, str | bytes | Mapping | set) or not isinstance(result, Iterable):
        raise ValueError(f"must return a list or an array, got {_describe(result)}")
    outputs = list(map(_convert_output, result))
    if len(outputs) != row_count:
        raise ValueError(f"must return {row_count} outputs, one for each input, got {len(outputs)}")
    return outputs


def _convert_output(output: object) -> object:
    if not (isinstance(output, list | tuple | np.ndarray | np.generic) or is_tensor(output)):
        # pandas's NA cannot be compared with a class.
        return None if type(output).__name__ == "NAType" else output
    try:
        values = to_numpy(output)
    except ValueError:  # Ragged, which the caller reports.
        return output
    if values.shape in ((), (1,)):
        return values.item()
    # This copies, because the function may reuse its output buffer.
    return values.astype(np.float64) if values.dtype.kind in "biuf" else values.tolist()


def _get_shape(output: object) -> tuple[int, ...] | None:
    if isinstance(output, np.ndarray):
        return output.shape if output.ndim == 1 and output.size else None
    return () if isinstance(output, str | int | float | None) else None


def _get_expected_shape(
    outputs: Mapping[int, object], kind: str | None, classes: LabelArray | None
) -> tuple[int, ...]:
    """Return the shape of one output: the most common one, unless the fit has determined it."""
    if kind == "labels":
        return ()
    shapes = list(map(_get_shape, itertools.islice(outputs.values(), 100)))
    shape = max(shapes, key=shapes.count) or ()
    can_be_scalar = classes is None or kind is None or len(classes) == 2
    return shape if classes is None or (can_be_scalar and not shape) else (len(classes),)


def _is_valid(output: object, kind: str) -> bool:
    try:
        stack_outputs([output], kind)
    except ValueError:
        return False
    return True


def _describe(output: object) -> str:
    if isinstance(output, np.ndarray):
        return f"shape {output.shape}: {output.round(4).tolist()!r:.80}"
    return f"{output!r:.80}"


def _format_rows(rows: Sequence[int]) -> str:
    if len(rows) == 1:
        return f"row {rows[0]}"
    if rows[-1] - rows[0] == len(rows) - 1:
        return f"rows {rows[0]} to {rows[-1]}"
    omitted_count = len(rows) - _MAX_LISTED_ROWS
    listed = ", ".join(map(str, rows[:_MAX_LISTED_ROWS]))
    return f"rows {listed}" + (f" and {omitted_count} more" if omitted_count > 0 else "")
