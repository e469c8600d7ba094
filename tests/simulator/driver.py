"""Triton's real JIT, CUDA driver and C launcher, on top of a stand-in for libcuda."""

import ctypes
import os
import re
import subprocess
import tempfile
import threading
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton.backends.nvidia.driver import CudaDriver

from tests.simulator import COMPILER, ptx
from tests.simulator.ptx.parsing import parameter_sizes

# The A100 has 163 KiB, but it shares its tiles with GPUs that have 99.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# Few, so that small problems already take several waves.
SM_COUNT = 2
STREAM = 1234
LAUNCH_FAILED = 719


class LaunchConfig(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(LaunchConfig), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)
ON_LOAD = ctypes.CFUNCTYPE(ctypes.c_uint64)


class LaunchRecord(NamedTuple):
    """All that reached the driver, and the memory that the kernel may touch."""

    name: str
    ptx: str
    programs: int
    threads: int
    shared_bytes: int
    stream: int
    parameters: list[bytes]
    regions: list[tuple[int, int]]


class StandInDriver:
    """Hands each launch to `execute`, and keeps the latest ones in `launches`."""

    def __init__(self, capability):
        self.capability = divmod(capability, 10)
        self.execute = ptx.execute
        self.launches = deque(maxlen=10_000)
        self.launched = set()  # the names of all kernels so far
        self._kernels = [None]  # by handle, which is never zero
        self._thread = threading.local()
        self._callbacks = ON_LAUNCH(self._on_launch), ON_LOAD(lambda: len(self._kernels) - 1)
        _load_libcuda().connect_stand_in(*self._callbacks, SHARED_BYTES[capability])

        self.triton = CudaDriver()
        self.triton.get_current_stream = lambda device: STREAM
        self.triton.get_device_capability = lambda device: self.capability
        triton.runtime.driver.set_active(self.triton)
        triton.knobs.runtime.kernel_load_start_hook.add(self._before_load)
        self._watch_launches()

    def serve_host_tensors(self):
        """Let `backend="triton"` take CPU tensors, with this architecture's tiles."""
        from prefer_kernels import gpu
        from prefer_kernels.gpu import tiles

        self.triton.get_current_device = lambda: -1  # what CPU and meta tensors report
        tiles.is_hopper = lambda device: self.capability[0] == 9
        obstacle = gpu.obstacle
        gpu.obstacle = lambda device: None if device.type == "cpu" else obstacle(device)

    def properties(self):
        major, minor = self.capability
        return SimpleNamespace(
            name="Pretend GPU",
            L2_cache_size=1 << 20,
            major=major,
            minor=minor,
            multi_processor_count=SM_COUNT,
            total_memory=1 << 30,
        )

    def _before_load(self, module, function, name, files, kernel_hash):
        self._kernels.append((name, Path(files[f"{name}.ptx"]).read_text()))

    def _watch_launches(self):
        """The driver sees only addresses, so the tensors' extents are noted on the way in."""
        from prefer_kernels.gpu.launch import Launch

        plain_call, thread = Launch.__call__, self._thread

        def call(launch, programs, tensors, *numbers):
            present = [tensor for tensor in tensors if tensor is not None]
            if len({tensor.device for tensor in present}) > 1:
                raise ptx.Fault("a kernel was given tensors on two devices")
            thread.regions, thread.error = list(map(_region, present)), None
            try:
                plain_call(launch, programs, tensors, *numbers)
            except RuntimeError as error:
                raise thread.error or error from None

        Launch.__call__ = call

    def _on_launch(self, config, handle, pointers):
        try:
            config, (name, text) = config.contents, self._kernels[handle]
            sizes = parameter_sizes(text)
            record = LaunchRecord(
                name,
                text,
                config.grid[0],
                config.block[0],
                config.shared_bytes,
                config.stream,
                [ctypes.string_at(pointers[at], size) for at, size in enumerate(sizes)],
                self._thread.regions,
            )
            self.launches.append(record)
            self.launched.add(name)
            self.execute(record)
        except BaseException as error:  # an exception cannot pass through the C launcher
            self._thread.error = error
            return LAUNCH_FAILED
        return 0


def _region(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def _load_libcuda():
    """Once it is loaded under the real one's name, Triton's modules link to it."""
    # A fixed folder, because its name is part of the key of Triton's compiled launcher.
    folder = Path(triton.knobs.cache.dir, "stand-in-libcuda")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, built = Path(__file__).with_name("libcuda.c"), Path(scratch, "libcuda.so.1")
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        subprocess.run([COMPILER, *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))
        built.replace(folder / built.name)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return library


def resources(kernel):
    """A compiled kernel's registers a thread, and bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)
