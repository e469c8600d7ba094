"""Which device, and how many cores, do the work."""

import os

import torch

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


def own_cores() -> int:
    """The cores that this process may run on, less the shares of torchrun's other local ranks."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(1, allowed // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
