"""From the ``backend`` and ``device`` parameters to a backend instance."""

import ctypes
import functools
import sys

from sklearn.base import clone

from rashomon_rep._utils import Device, resolve_device
from rashomon_rep.neighbors.base import Backend
from rashomon_rep.neighbors.faiss_backend import FaissBackend
from rashomon_rep.neighbors.numpy_backend import NumpyBackend
from rashomon_rep.neighbors.torch_backend import TorchBackend

# Below this many pool entries, starting torch and CUDA takes longer than most searches.
_MIN_GPU_POOL_SIZE = 2**23


def resolve_backend(
    backend: str | Backend,
    device: Device,
    pool_size: int,
    restored: bool = False,
    data_device: str | None = None,
) -> Backend:
    """Return the backend for a pool of ``pool_size`` entries.

    A ``restored`` pool was fitted elsewhere, and moves to the CPU if its GPU is not here. A pool
    that is already on the GPU ``data_device`` is searched there by default.
    """
    uses_torch = isinstance(backend, TorchBackend) or (
        isinstance(backend, str) and backend in ("auto", "torch")
    )
    if data_device and uses_torch and device == "auto":
        device = data_device
    if isinstance(backend, Backend):
        if backend.remote:
            return backend.placed(str(device), pool_size, restored)
        return _assign_device(backend, device, restored)
    if not isinstance(backend, str) or backend not in ("auto", "numpy", "torch", "faiss"):
        raise ValueError(
            "backend must be 'auto', 'numpy', 'torch', 'faiss' or an instance of a "
            f"rashomon_rep.neighbors.Backend subclass, got {backend!r}."
        )
    device = _check_device(device, restored)
    if backend == "auto":
        on_gpu = device != "cpu" and (device != "auto" or _is_gpu_faster(pool_size))
        backend = "torch" if on_gpu else "numpy"
    if backend != "numpy":
        return TorchBackend(device=device) if backend == "torch" else FaissBackend(device=device)
    if device not in ("auto", "cpu"):
        raise ValueError(f"backend='numpy' runs on the CPU. For device={device!r}, use 'torch'.")
    return NumpyBackend()


def _assign_device(backend: Backend, device: Device, restored: bool) -> Backend:
    """A backend's own ``device`` option takes precedence, unless it is ``"auto"``."""
    if isinstance(backend, TorchBackend | FaissBackend):
        device = device if backend.device == "auto" else backend.device
        return clone(backend).set_params(device=_check_device(device, restored))
    _check_device(device, restored)
    return backend


def _check_device(device: Device, restored: bool) -> str:
    if device in ("auto", "cpu"):
        return str(device)
    try:
        resolved = resolve_device(device)
    except ValueError:
        if restored:
            return "cpu"
        raise
    return "cpu" if resolved.type == "cpu" else str(resolved)


def _is_gpu_faster(pool_size: int) -> bool:
    return pool_size >= _MIN_GPU_POOL_SIZE and _has_cuda()


@functools.cache
def _has_cuda() -> bool:
    # Check for the driver first, so that a machine without one does not import torch.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return resolve_device("auto").type == "cuda"
