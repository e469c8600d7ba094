"""Which back end serves a device."""

import logging
from functools import cache
from typing import Literal

import torch

from prefer_fast.choices import Backend, check_choice
from prefer_fast.errors import PreferError, first_line
from prefer_fast.ops.engines import Kernels

log = logging.getLogger("prefer_fast")


def resolve_backend(backend: str, device: torch.device | str) -> Literal["triton", "torch"]:
    """`auto` is Triton on the GPUs that it supports, and PyTorch everywhere else."""
    if backend == "torch":
        return "torch"
    if backend != "auto":
        check_choice("backend", backend, Backend)
    if not isinstance(device, torch.device):
        device = torch.device(device)
    if backend == "auto":
        return _automatic_backend(device)
    if obstacle := _triton_obstacle(device):
        raise PreferError(f"the triton back end cannot run: {obstacle}")
    return "triton"


@cache
def kernels() -> Kernels:
    """Imported on first use, because the PyTorch back end must work without Triton."""
    from prefer_kernels import gpu

    return gpu


@cache
def _automatic_backend(device: torch.device) -> Literal["triton", "torch"]:
    if device.type != "cuda":
        return "torch"
    if obstacle := _triton_obstacle(device):
        _warn_once(obstacle)
        return "torch"
    return "triton"


@cache
def _warn_once(obstacle: str) -> None:
    log.warning("using the slower PyTorch back end, as the triton one cannot run: %s", obstacle)


@cache
def _triton_obstacle(device: torch.device) -> str | None:
    try:
        interpreted = kernels().INTERPRETED
    except ImportError as error:
        return f"Triton is not installed ({first_line(error)})"
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return "PyTorch sees no CUDA GPU"
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0 or above"
        return None if interpreted else kernels().missing_tool()
    if device.type == "cpu" and interpreted:
        return None
    return f"it needs a CUDA GPU, or TRITON_INTERPRET=1 on a CPU, and the device is {device}"
