"""Which device does the work, and in which precision."""

import torch

from prefer_fast.choices import Precision
from prefer_fast.errors import PreferError

DeviceLike = str | torch.device | None


def resolve_device(device: DeviceLike) -> torch.device:
    """A device that exists. None means the current CUDA device, or the CPU where there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise PreferError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise PreferError(f"device {device!r} is not supported; use cpu, cuda or cuda:N")
    if (chosen.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise PreferError(f"device {device!r} was asked for, but torch finds {found} CUDA devices")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


def tower_dtypes(
    precision: Precision, device: torch.device, plain_vit: bool
) -> tuple[torch.dtype, torch.dtype]:
    """What the text tower and the image tower compute in."""
    if precision != "auto":
        return getattr(torch, precision), getattr(torch, precision)
    if device.type == "cuda":
        return torch.float16, torch.float16
    # A CPU's fast type is bfloat16. It changes one ResNet answer in twenty, and in the text tower
    # its rounding would be stored in the classifier for good.
    fast = plain_vit and torch.cpu._is_avx512_bf16_supported()
    return torch.float32, torch.bfloat16 if fast else torch.float32
