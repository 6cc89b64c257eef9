"""The reduced-precision formats that a model runs in, and the matching error tolerance."""

from typing import Any

import torch
from torch import nn

from rashomon_rep.encoders.model import Model

# The relative error between two correct results, for example in different batches.
_FLOAT32_TOLERANCE = 1e-4
_REDUCED_TOLERANCES = frozendict(tf32=5e-3, float16=5e-3, bf16=4e-2, bfloat16=4e-2)
_LAYER_TYPES = frozendict(matmul=nn.Module, conv=nn.modules.conv._ConvNd, rnn=nn.RNNBase)

# Each is an operation and a number format, such as ("conv", "tf32").
type ReducedFormats = set[tuple[str, str]]


def get_backend_formats(device: torch.device) -> ReducedFormats:
    """Return the float32 operations that the process runs in reduced precision on ``device``."""
    backends: Any = torch.backends  # Its precision settings have no type stubs.
    if device.type == "cuda":
        operations = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    elif device.type == "cpu":
        operations = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    else:
        return set()
    return {
        (name, operation.fp32_precision)
        for name, operation in zip(_LAYER_TYPES, operations, strict=True)
        if operation.fp32_precision in _REDUCED_TOLERANCES
    }


def get_reduced_formats(
    model: Model, precision: str, backend_formats: ReducedFormats | None = None
) -> ReducedFormats:
    """Return every source of rounding beyond float32. Pass a cluster's ``backend_formats``."""
    if backend_formats is None:
        backend_formats = get_backend_formats(model.device)
    formats = {
        (operation, name)
        for operation, name in backend_formats
        if any(isinstance(layer, _LAYER_TYPES[operation]) for layer in model.module.modules())
    }
    dtypes = {weight.dtype for weight in model.module.parameters()}
    formats |= {("weights", str(dtype).removeprefix("torch.")) for dtype in dtypes}
    formats.add(("autocast", precision))
    return {(operation, name) for operation, name in formats if name in _REDUCED_TOLERANCES}


def get_tolerance(formats: ReducedFormats) -> float:
    return max((_REDUCED_TOLERANCES[name] for _, name in formats), default=_FLOAT32_TOLERANCE)
