"""A stand-in for Triton's CUDA driver, with which the real launchers compile without a GPU.

Calls on meta tensors go through the JIT's own specialisation and the real compiler, and are then
recorded instead of run. It needs a process in which TRITON_INTERPRET is not set.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from prefer_kernels import tiles

# The A100 has 163 KiB, but it shares its tiles with cards that have 99.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
STREAM = 1234


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability
        self.launches = []
        limits = {"max_shared_mem": SHARED_BYTES[capability]}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: limits,
            load_binary=lambda name, *_: (1, name, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def install(self):
        triton.runtime.driver.set_active(self)
        tiles.is_hopper = lambda device: self.capability == 90
        return self

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return -1  # what a meta tensor reports

    def get_current_stream(self, device):
        return STREAM

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, extra, enter, leave, *arguments):
            record = {"source": source, "grid": (x, y, z), "stream": stream}
            self.launches.append(SimpleNamespace(**record, hash=metadata.hash, arguments=arguments))

        return launch


def compiled_kernels(*functions):
    """What the JIT has compiled of these functions so far, by hash."""
    caches = [cache[0] for function in functions for cache in function.device_caches.values()]
    return {kernel.hash: kernel for cache in caches for kernel in cache.values()}


def resources(kernel):
    """Registers a thread, and bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)
