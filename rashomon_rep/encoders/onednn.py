"""Linear layers on oneDNN, for the processors on which torch's default is slow.

Torch multiplies float32 matrices with MKL, which does not use AVX-512 on AMD processors. oneDNN,
which torch also ships, is twice as fast there.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# With fewer rows, converting the input's layout takes longer than the faster product saves.
_MIN_ROWS = 16


def use_onednn_linear() -> AbstractContextManager[object]:
    """Return a thread-local context for float32 CPU inference. It does not modify the model."""
    is_enabled = _is_onednn_faster() and torch.backends.mkldnn.enabled
    return _OneDnnLinear() if is_enabled else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _can_use_onednn(*args):
            return func(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def _can_use_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    parameters = [weight] if bias is None else [weight, bias]
    return (
        all(map(_is_dense_cpu_float32, (inputs, *parameters)))
        and (bias is None or bias.shape == weight.shape[:1])
        # oneDNN returns incorrect results for a strided bias, without an error.
        and all(parameter.is_contiguous() for parameter in parameters)
        and weight.ndim == 2
        and inputs.shape[-1:] == weight.shape[1:]
        and inputs.numel() >= _MIN_ROWS * weight.shape[1] > 0
        # The model may enable autocast itself.
        and not torch.is_autocast_enabled("cpu")
    )


def _is_dense_cpu_float32(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_cpu
        and not tensor.is_nested
    )


@functools.cache
def _is_onednn_faster() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpu_info.exists()
        and "AuthenticAMD" in cpu_info.read_text()
    )
