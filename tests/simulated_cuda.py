"""A CUDA device that computes on the CPU, so that device errors show on any machine.

As on a real GPU, an operation on tensors of two devices raises, and so does ``.numpy()``.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
_FACTORY_NAMES = ("arange", "empty", "full", "ones", "rand", "randperm", "tensor", "zeros")
_move_tensor = torch.Tensor.to


class CudaTensor(torch.Tensor):
    device = DEVICE
    is_cuda = True
    is_cpu = False
    # The size of each copy to the host, in elements.
    host_copy_sizes = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name in ("cpu", "numpy") or (name == "copy_" and not isinstance(args[0], CudaTensor)):
            CudaTensor.host_copy_sizes.append(args[-1].numel())
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args[:-1], args[-1].clone(), **kwargs)
        operands = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        if any(not isinstance(one, CudaTensor) and one.ndim for one in operands):
            raise RuntimeError(f"{name} expected all tensors to be on the same device.")
        if dtype := kwargs.pop("out_dtype", None):
            args = [one.to(dtype) for one in args]
        return super().__torch_function__(function, types, args, kwargs)


def is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def wrap_factory(factory):
    @functools.wraps(factory)
    def create_tensor(*args, device=None, **options):
        if not is_cuda(device):
            return factory(*args, device=device, **options)
        requires_grad = options.pop("requires_grad", False)
        return torch.Tensor._make_subclass(CudaTensor, factory(*args, **options), requires_grad)

    return create_tensor


def move_tensor(tensor, *args, **options):
    if not (args and isinstance(args[0], str | torch.device)):
        return _move_tensor(tensor, *args, **options)
    if not is_cuda(args[0]):
        return tensor.cpu()
    return tensor if tensor.is_cuda else tensor.clone().as_subclass(CudaTensor)


def install_simulated_cuda(monkeypatch, free_bytes=2**30):
    """Return the list that receives the element count of each copy to the host."""
    for name in _FACTORY_NAMES:
        monkeypatch.setattr(torch, name, wrap_factory(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "to", move_tensor)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        # Too old for Triton, so the torch equivalents of the kernels run.
        "get_device_capability": (7, 5),
        "get_arch_list": ["sm_75", "sm_90", "compute_120"],
        "mem_get_info": (free_bytes, free_bytes),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    monkeypatch.setattr(CudaTensor, "host_copy_sizes", [])
    return CudaTensor.host_copy_sizes
