"""Launch a kernel on its tensors' device and stream, with little Python on the way."""

import threading
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime import driver

Number: TypeAlias = int | float | None

INTERPRETED: bool = triton.knobs.runtime.interpret

# The releases whose `CompiledKernel.run` is known to take the arguments used below. Any other
# goes through the JIT every time, which is slower by some microseconds and otherwise the same.
_DIRECT = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"])

# The interpreter patches triton.language while it runs, and the JIT's caches have no lock.
_JIT_LOCK = threading.Lock()


class Launch:
    """A kernel with its constants fixed. Its parameters are pointers, numbers, then constants.

    The JIT spends longer finding a compiled kernel than a small problem spends on the GPU, so
    each one is remembered here under everything that the JIT could have specialised it on.
    """

    def __init__(
        self, kernel: Any, num_warps: int, num_stages: int, per_sm: int, **constants: object
    ) -> None:
        """`per_sm` is how many programs must fit in one SM's registers together."""
        self._kernel = kernel
        self._constants = tuple(constants[name] for name in kernel.arg_names[-len(constants) :])
        self._options = {
            "num_warps": num_warps,
            "num_stages": num_stages,
            # Without a stated limit, ptxas spills a few registers to land on a round number.
            "maxnreg": min(255, 65536 // (per_sm * num_warps * 32) // 8 * 8),
            # Sorting relies on integers that wrap, which TRITON_DEBUG would otherwise trap.
            "sanitize_overflow": False,
        }
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, tensors: tuple[Tensor | None, ...], *numbers: Number) -> None:
        if INTERPRETED:
            with np.errstate(all="ignore"):  # a GPU does not warn of infinities either
                self._through_jit(programs, tensors, numbers)
            return
        assert tensors[0] is not None
        device, active = tensors[0].get_device(), driver.active
        if device != active.get_current_device():
            with torch.cuda.device(device):
                return self(programs, tensors, *numbers)
        key: list[object] = [device]
        addresses: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                key += tensor.dtype, address % 16 == 0
        for number in numbers:
            if isinstance(number, int):
                key += number == 1, number % 16 == 0, number >> 31
            else:
                key.append(type(number))
        compiled = self._compiled.get(signature := tuple(key))
        if compiled is None:
            compiled = self._through_jit(programs, tensors, numbers)
            if _DIRECT:
                self._compiled[signature] = compiled
            return
        stream = active.get_current_stream(device)
        compiled.run(
            programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None,
            *addresses, *numbers, *self._constants,
        )  # fmt: skip

    def _through_jit(
        self, programs: int, tensors: tuple[Tensor | None, ...], numbers: tuple[Number, ...]
    ) -> Any:
        with _JIT_LOCK:
            return self._kernel[(programs,)](*tensors, *numbers, *self._constants, **self._options)


@cache
def row_launch(kernel: Any, channels: int, **constants: object) -> Launch:
    """For a kernel that holds a whole embedding at once, eight channels a thread."""
    block_f = max(32, triton.next_power_of_2(channels))
    num_warps = min(16, max(1, block_f // 256))
    return Launch(kernel, num_warps, 1, 16 // num_warps, F=channels, BLOCK_F=block_f, **constants)
