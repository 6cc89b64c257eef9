"""What a device and the caller's process-wide settings allow."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import Tensor


@functools.cache
def can_use_triton(device: torch.device) -> bool:
    """Triton needs compute capability 8.0, and builds its launcher with a C compiler."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def is_precision_lowered(device: torch.device) -> bool:
    """Whether the caller lets float32 products run in TF32 or bfloat16."""
    flags = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return device.type != "mps" and flags.matmul.fp32_precision not in ("none", "ieee")


def multiply_in_float32(queries: Tensor, pool: Tensor) -> Tensor:
    """Return ``queries @ pool.T`` for float16 or float32 rows, summed in at least float32.

    The precision flags are process-wide, so they are bypassed and never changed.
    """
    is_half_on_cuda = queries.is_cuda and queries.dtype == torch.float16
    with torch.autocast(queries.device.type, enabled=False):
        if is_half_on_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation:
            return torch.mm(queries, pool.T, out_dtype=torch.float32)
        dtype = torch.float64 if is_precision_lowered(queries.device) else torch.float32
        return (queries.to(dtype) @ pool.to(dtype).T).float()
