"""The provider-independent interface of a loaded model, and its batched execution."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rashomon_rep._utils import Float32Array
from rashomon_rep.encoders.onednn import use_onednn_linear
from rashomon_rep.encoders.preprocessing import Preprocessing, get_shape_key
from rashomon_rep.encoders.types import ImageSize, ModelInputs, Outputs, RowOutputs

AUTOCAST_DTYPES = frozendict(float32=None, float16=torch.float16, bfloat16=torch.bfloat16)


@dataclass(eq=False)
class Model:
    """``forward(module, batch)`` returns the features, or a dict of them and the logits."""

    module: torch.nn.Module
    preprocessing: Preprocessing
    forward: Callable[[Any, Any], Any]
    # Further settings that affect the output. They are part of the cache key.
    options: object = None
    # Whether several threads may call ``forward`` concurrently.
    is_reentrant: bool = True
    # The hash of the weights as loaded. A provider sets it if it then rewrites them.
    weights_digest: str | None = None

    # Memoized checks. A pretrained model is immutable, and a user's model is wrapped for each job.
    settings_digest: str | None = None
    probe_rows: dict[object, list[RowOutputs | None]] = field(default_factory=dict)
    is_deterministic: bool = False
    # The width and height of an image that the model accepts.
    sample_size: ImageSize = None

    @property
    def modality(self) -> str:
        return self.preprocessing.modality

    @functools.cached_property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.module.parameters()), torch.device("cpu"))


class Batch(NamedTuple):
    rows: list[int]
    prepared: dict[int, object]
    inputs: ModelInputs


class BatchRunner:
    """Collates and runs one model's batches during one job."""

    def __init__(self, model: Model, precision: str) -> None:
        self.model = model
        self._precision = precision
        self._max_rows = model.preprocessing.max_rows

    def make_batches(self, prepared: Mapping[int, object]) -> list[Batch]:
        """Collate the prepared sample of each row. Only samples of one shape share a batch."""
        rows_by_shape: dict[Hashable, list[int]] = {}
        for row, sample in prepared.items():
            rows_by_shape.setdefault(get_shape_key(sample), []).append(row)
        return [
            self._collate_batch({row: prepared[row] for row in rows})
            for group in rows_by_shape.values()
            for rows in itertools.batched(group, self._max_rows or len(group))  # noqa: B911
        ]

    def run_batch(self, batch: Batch) -> Outputs:
        """Return a batch's outputs, halving the batch size after each out-of-memory error."""
        if len(batch.rows) <= (self._max_rows or len(batch.rows)):
            try:
                return self._run_forward(batch)
            except RuntimeError as error:
                if not _is_out_of_memory(error) or len(batch.rows) == 1:
                    raise
                self._max_rows = len(batch.rows) // 2
        # Outside the handler, the traceback no longer holds the failed pass's tensors.
        results = list(map(self.run_batch, self.make_batches(batch.prepared)))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _collate_batch(self, prepared: dict[int, object]) -> Batch:
        inputs = self.model.preprocessing.collate_batch(list(prepared.values()))
        if self.model.device.type == "cuda":
            with torch.cuda.device(self.model.device):
                inputs = map_tensors(torch.Tensor.pin_memory, inputs)
        return Batch(list(prepared), prepared, inputs)

    def _run_forward(self, batch: Batch) -> Outputs:
        device = self.model.device
        dtype = AUTOCAST_DTYPES[self._precision]
        inputs = map_tensors(lambda tensor: move_tensor(tensor, device), batch.inputs)
        inputs = self.model.preprocessing.finish_batch(inputs)
        with (
            torch.no_grad(),
            # Entered even when disabled, to override the caller's autocast.
            torch.autocast(device.type, dtype, enabled=dtype is not None),
            use_onednn_linear() if device.type == "cpu" and dtype is None else nullcontext(),
        ):
            result = self.model.forward(self.model.module, inputs)
        tensors = result if isinstance(result, dict) else {"features": result}
        outputs = {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}
        self._check_features(outputs["features"], batch.rows)
        return outputs

    def _check_features(self, features: Float32Array, rows: list[int]) -> None:
        if features.ndim != 2 or len(features) != len(rows):
            raise ValueError(
                f"The model's features must have shape ({len(rows)}, width), got {features.shape}. "
                "Pool them in a module, and wrap that in TorchEncoder."
            )
        is_finite = np.isfinite(features).all(axis=1)
        if not is_finite.all():
            is_float16 = self._precision == "float16"
            remedy = "Use precision='bfloat16' or 'float32'." if is_float16 else "Check the model."
            raise ValueError(
                f"The model's embedding of row {rows[is_finite.argmin()]} contains NaN or infinity."
                f" {remedy}"
            )


def move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "mps" and tensor.dtype == torch.float64:  # MPS has no float64.
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


def _is_out_of_memory(error: RuntimeError) -> bool:
    # MPS raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def map_tensors(function: Callable[[torch.Tensor], object], inputs: object) -> Any:
    if isinstance(inputs, Mapping):
        return {key: map_tensors(function, value) for key, value in inputs.items()}
    return function(inputs) if isinstance(inputs, torch.Tensor) else inputs


def call_module(module: torch.nn.Module, inputs: ModelInputs) -> Any:
    return module(**inputs) if isinstance(inputs, Mapping) else module(inputs)
