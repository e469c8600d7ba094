"""A GPU for machines without one: the kernels are really compiled, and their PTX is emulated.

`tests/conftest.py` installs it from the environment:

    SIMULATE=sm_90         `backend="triton"` on CPU tensors runs compiled code; or sm_80
    SIMULATE=sm_90,cuda    and tensors pretend to be on CUDA, so every GPU branch is taken
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
ARCHITECTURE, _, PRETEND = os.environ.get("SIMULATE", "").partition(",")
COMPILER = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")

needs_compiler = pytest.mark.skipif(
    not COMPILER, reason="the simulator needs a C compiler, so no compiled kernel was checked"
)


def install():
    """Returns the stand-in driver. Call it before anything imports Triton or asks for CUDA."""
    if ARCHITECTURE not in ("sm_80", "sm_90") or PRETEND not in ("", "cuda"):
        raise ValueError("SIMULATE must be sm_80 or sm_90, and may end in ,cuda")
    os.environ["TRITON_INTERPRET"] = "0"
    torch.cuda.is_available()  # torch settles this once, and must not ask the stand-in
    from tests.simulator.driver import StandInDriver

    driver = StandInDriver(int(ARCHITECTURE.removeprefix("sm_")))
    if PRETEND:
        from tests.simulator import pretend_cuda

        pretend_cuda.install(driver)
    else:
        driver.serve_host_tensors()
    return driver


def run_simulated(setting, *arguments):
    """Run Python in a new process with SIMULATE set, and return what it prints."""
    paths = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]
    changes = {"SIMULATE": setting, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | changes | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout
