"""The ``device`` parameter."""

import re

lazy import torch


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the torch device for ``"auto"`` or a device name. A missing GPU raises.

    A CUDA device always has an index, since each thread has its own current device.
    """
    if device == "auto":
        if torch.cuda.is_available() and _is_supported(torch.cuda.current_device()):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be 'auto', 'cpu' or a torch device name such as 'cuda:0', got {device!r}."
        ) from error
    if resolved.type != "cpu":
        module = getattr(torch, resolved.type, None)
        device_count = module.device_count() if module and module.is_available() else 0
        if (resolved.index or 0) >= device_count:
            raise ValueError(
                f"device={device!r} was requested, but torch finds {device_count} {resolved.type} "
                "devices here. Use device='auto' or 'cpu'."
            )
    if resolved.type != "cuda":
        return resolved
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if not _is_supported(index):
        raise ValueError(
            f"device={device!r} has compute capability {torch.cuda.get_device_capability(index)}, "
            f"but this torch was built for {torch.cuda.get_arch_list()}. Use device='cpu', or "
            "install a torch build for that GPU."
        )
    return torch.device("cuda", index)


def _is_supported(index: int) -> bool:
    """Whether the torch build has kernels for a CUDA device. ROCm builds list no ``sm_`` names."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return 10 * major + minor >= min(map(int, built), default=0)
