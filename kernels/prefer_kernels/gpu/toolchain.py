"""Whether the kernels can run on this host. Slim containers often cannot compile them."""

import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import torch
import triton

from prefer_kernels.gpu.launch import INTERPRETED


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return "PyTorch sees no CUDA GPU"
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0 or above"
        return None if INTERPRETED else _missing_tool()
    if device.type == "cpu" and INTERPRETED:
        return None
    return f"it needs a CUDA GPU, or TRITON_INTERPRET=1 on a CPU, and the device is {device}"


def _missing_tool() -> str | None:
    """What stops Triton from building kernels and their C launcher, and how to mend it."""
    cache = Path(triton.knobs.cache.dir)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError:
        return f"Triton cannot write to its cache, {cache}; set TRITON_CACHE_DIR to another folder"
    if not triton.knobs.build.impl:
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler and finds no {' or '.join(compilers)}; install one"
        if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
            return "Triton needs Python's C headers; install them (python3-dev on Debian)"
    try:
        triton.runtime.driver.active.get_current_target()  # builds and loads its C module
    except Exception as error:  # a missing libcuda, for one, is a failed assert
        return f"Triton cannot start: {error!r}"
    return None
