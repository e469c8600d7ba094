"""Run the PTX that Triton emits, in NumPy, one block at a time with its threads in lock step.

It checks what compute-sanitizer would: bounds and alignment, shared-memory races between warps,
reads of an asynchronous copy before its wait, and writes under a running wgmma. As on a GPU,
tensor cores truncate their sums and `max` ignores NaN. Time and races between blocks are not
modelled. An instruction that it does not know is a fault.
"""

import numpy as np

from tests.simulator.ptx import arithmetic, tensor_cores, transfers
from tests.simulator.ptx.memory import Fault, GlobalMemory
from tests.simulator.ptx.parsing import parse
from tests.simulator.ptx.threads import ThreadBlock

__all__ = ["Fault", "execute"]

HANDLERS = arithmetic.HANDLERS | transfers.HANDLERS | tensor_cores.HANDLERS


def execute(launch):
    """Run a `driver.LaunchRecord` on the host memory that its parameters point to."""
    program, memory = parse(launch.ptx), GlobalMemory(launch.regions)
    with np.errstate(all="ignore"):
        for index in range(launch.programs):
            ThreadBlock(launch, index, memory).run(program, HANDLERS)
