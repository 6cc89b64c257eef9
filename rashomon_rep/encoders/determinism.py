"""Rejects a model or a preprocessing function whose output for one sample varies."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from rashomon_rep.encoders import probes
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.precision import get_reduced_formats, get_tolerance
from rashomon_rep.encoders.tasks import SampleReader
from rashomon_rep.encoders.types import RowOutputs

# A flip with probability 0.5 passes 16 repetitions once in 65,536 checks.
_PREPROCESS_REPEATS = 16
# Multiplies the repetitions for code that advances a global generator, to detect rare random steps.
# A draw alone is no evidence: some models draw in eval mode, and so may another thread.
_GENERATOR_USE_FACTOR = 16


class NondeterministicError(ValueError):
    """A model or its preprocessing is random."""


class _GeneratorStates:
    """A snapshot of the global random generators of Python, NumPy and torch."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)  # noqa: NPY002
        self._cpu = torch.get_rng_state()
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type in ("cuda", "mps", "xpu")
        }

    def has_changed(self) -> bool:
        return self._to_values() != _GeneratorStates(self._accelerators)._to_values()

    def restore_states(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002
        torch.set_rng_state(self._cpu)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def _to_values(self) -> list[object]:
        tensors = [self._cpu, *self._accelerators.values()]
        arrays = [*(tensor.numpy() for tensor in tensors), *self._numpy["state"].values()]
        return [self._python, *(np.asarray(array).tobytes() for array in arrays)]


@contextmanager
def require_determinism(
    models: Mapping[str, Model], precision: str, reader: SampleReader
) -> Iterator[None]:
    """Check new models before a job, and the others after it if the job drew random numbers."""
    states = _GeneratorStates({model.device for model in models.values()})
    skipped_views = [view for view, model in models.items() if model.is_deterministic]
    read_sample = functools.cache(reader.decode_first_sample)
    try:
        for view, model in models.items():
            if view not in skipped_views:
                _check_model(view, model, precision, read_sample())
        yield
        if skipped_views and states.has_changed():
            for view in skipped_views:
                _check_model(view, models[view], precision, read_sample())
    except NondeterministicError:
        # Only on this path, because restoring also rewinds the draws of other threads.
        states.restore_states()
        raise


def _check_model(view: str, model: Model, precision: str, sample: object) -> None:
    model.is_deterministic = False
    # A blank image or a one-word text is invariant to a flip or a shuffle. A large image is slow.
    if image := getattr(sample, "image", None):
        model.sample_size = image.size
        probe: object = probes.make_probe_image(0, probes.limit_image_size(image.size))
    else:
        probe = probes.make_probe_samples(None)[0]
    tolerance = get_tolerance(get_reduced_formats(model, precision))

    def has_close_rows(first: list[RowOutputs], second: list[RowOutputs]) -> bool:
        return probes.compute_error(first, second) <= tolerance

    for candidate in (probe, sample):
        prepare = functools.partial(probes.preprocess_sample, model, candidate)
        is_varying = _has_varying_result(prepare, _has_equal_tensors, _PREPROCESS_REPEATS, model)
        if is_varying is not None:
            break
    if is_varying:
        raise NondeterministicError(
            f"The preprocess of view {view!r} is not deterministic: it returned different tensors "
            "for one sample. Remove its random steps, and pass the evaluation transform."
        )
    embed = functools.partial(probes.embed_samples, model, precision, [sample])
    is_varying = _has_varying_result(embed, has_close_rows, 1, model)
    if is_varying:
        raise NondeterministicError(
            f"The model of view {view!r} is not deterministic: it returned different outputs for "
            "one sample in eval mode. Disable its dropout or other random steps, as in "
            "F.dropout(x, training=self.training)."
        )
    model.is_deterministic = is_varying is not None


def _has_equal_tensors(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return all(
        left.shape == right.shape and torch.allclose(left, right, 0, 0, equal_nan=True)
        for left, right in zip(first, second, strict=True)
    )


def _has_varying_result[Result](
    run: Callable[[], Result], is_equal: Callable[[Result, Result], bool], count: int, model: Model
) -> bool | None:
    """Compare ``count`` calls with a first. If that raises, return None: the job reports it."""
    states = _GeneratorStates({model.device})
    try:
        expected = run()
    except Exception:
        return None
    if states.has_changed():
        count *= _GENERATOR_USE_FACTOR
    return not all(is_equal(run(), expected) for _ in range(count))
