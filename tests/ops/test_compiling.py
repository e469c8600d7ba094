"""Compiling the Numba kernels for each processor, and caching them, in new processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prefer_kernels
from tests.ops.support import NUMBA

pytestmark = pytest.mark.skipif(not NUMBA, reason="needs an x86 CPU")

COMPILING = "compiling the CPU kernels, once for this machine\n"
# Of all kernels, this one is the quickest to compile.
SELECT = """
import torch
from prefer_fast import ops

def select():
    weights = torch.tensor([[3.0, 1, 2]])
    chosen = ops.backends.kernels_for("numba", weights.device)
    assert chosen.select(weights, weights, None, 2, torch.float32)[1].tolist() == [[3, 0, 2]]
"""


def start(script=SELECT + "select()", **variables):
    """A variable that is None is unset."""
    environment = os.environ | {"NUMBA_CACHE_DIR": None} | variables
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    command = [sys.executable, "-P", "-c", script]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def said(process):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    return errors


def test_a_cache_through_its_life(tmp_path):
    sources = tmp_path / "site/prefer_kernels"
    shutil.copytree(Path(prefer_kernels.__file__).parent, sources)
    host = {"PYTHONPATH": sources.parent, "XDG_CACHE_HOME": tmp_path / "cache"}
    host["PYTHONDONTWRITEBYTECODE"] = 1
    installed = set(sources.rglob("*"))

    at_once = [said(process) for process in [start(**host) for _ in range(3)]]
    assert COMPILING in at_once
    assert set(at_once) <= {COMPILING, ""}
    assert said(start(**host)) == ""
    assert set(sources.rglob("*")) == installed, "an install may be read-only"

    for file in (tmp_path / "cache").rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:100])
    assert said(start(**host)) == COMPILING
    assert said(start(**host)) == ""

    # The kernel is not in this file, but has one of its constants compiled in.
    with (sources / "weights.py").open("a") as file:
        file.write("NOISE_CEILING = 0.3\n")
    assert said(start(**host)) == COMPILING


def test_with_no_home_folder_it_compiles_and_says_how_to_keep_the_result():
    errors = said(start(HOME=os.devnull, XDG_CACHE_HOME=None))
    assert errors.startswith(COMPILING)
    assert "NUMBA_CACHE_DIR" in errors


def test_threads_and_a_fork_while_compiling(tmp_path):
    script = """
import logging, multiprocessing, threading
from concurrent.futures import ThreadPoolExecutor
from prefer_kernels.threads import across_cores

def in_two_threads():
    meeting = threading.Barrier(2, timeout=60)
    across_cores(lambda _: (meeting.wait(), select()), range(2), 2)

compiling = threading.Event()
logging.getLogger("prefer_fast").addFilter(lambda record: compiling.set())
with ThreadPoolExecutor() as pool:
    parent = pool.submit(in_two_threads)
    assert compiling.wait(60)
    child = multiprocessing.get_context("fork").Process(target=in_two_threads, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    parent.result()
"""
    said(start(SELECT + script, NUMBA_CACHE_DIR=tmp_path))
    assert list(tmp_path.glob("prefer-fast/kernels/*/*.nbc"))


def test_without_numba_auto_says_so_once_and_uses_pytorch():
    script = """
import sys, torch, prefer_fast as pf
pf.masked_topk, pf.Classifier
assert "numba" not in sys.modules
sys.modules["numba"] = None
for _ in range(2):
    assert pf.masked_topk(torch.eye(2), torch.eye(2), k=1).indices.tolist() == [[0], [1]]
"""
    (warning,) = said(start(script)).splitlines()
    assert "Numba is not installed" in warning


AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


@pytest.mark.parametrize(
    ("features", "instruction"),
    [
        (AVX2, "vpmaddubsw.*ymm"),
        (f"{AVX2},+avxvnni", "vpdpbusd.*ymm"),
        (AVX512, "vpmaddubsw.*zmm"),
        (f"{AVX512},+avx512vnni", "vpdpbusd.*zmm"),
    ],
)
def test_each_instruction_set_gets_its_dot_product(features, instruction):
    """It is compiled on any host, and run at the bytes' extremes where the host can."""
    script = f"""
import re, llvmlite.binding, numba, numpy as np
from prefer_kernels.cpu.simd import LANES, LARGEST_SIGNED, add_dots, load_ints, store_ints

@numba.njit("void(int32[::1], int32[::1], int32[::1])")
def dots(out, weights, images):
    store_ints(out, 0, add_dots(load_ints(out, 0), load_ints(weights, 0), load_ints(images, 0)))

assert re.search({instruction!r}, dots.inspect_asm(dots.signatures[0]))
if all(llvmlite.binding.get_host_cpu_features().get(f[1:]) for f in {features!r}.split(",")):
    weights, out = np.full((LANES, 4), 255, np.uint8), np.arange(LANES, dtype=np.int32)
    images = np.linspace(-LARGEST_SIGNED, LARGEST_SIGNED, 4 * LANES).astype(np.int8).reshape(-1, 4)
    dots(out, weights.view(np.int32).ravel(), images.view(np.int32).ravel())
    assert (out == np.arange(LANES) + 255 * images.sum(1)).all()
"""
    said(start(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features))


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="every other test runs as AVX2 here"
)
def test_the_kernels_compiled_for_avx2(tmp_path):
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("screen", "cpu_kernels")]
    script = f"import sys, pytest; sys.exit(pytest.main(['-qx', *{files!r}]))"
    said(start(script, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=AVX2, NUMBA_CACHE_DIR=tmp_path))
