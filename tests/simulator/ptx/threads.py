"""One block's registers and control flow. A register holds an element for each thread."""

import numpy as np

from tests.simulator.ptx.memory import SHARED_START, Fault, SharedMemory
from tests.simulator.ptx.numbers import constant, dtype_of, unsigned

UNINITIALISED = "0xDEADBEEFDEADBEEF"
REGISTER_BYTES = {"%rd": 8, "%rs": 2, "%r": 4, "%f": 4}


class ThreadBlock:
    def __init__(self, launch, index, memory):
        self.threads, self.parameters = launch.threads, launch.parameters
        self.memory, self.shared = memory, SharedMemory(launch.shared_bytes)
        self.warp, self.lane = np.divmod(np.arange(self.threads), 32)
        special = {
            "%tid.x": np.arange(self.threads),
            "%laneid": self.lane,
            "%ctaid.x": index,
            "%nctaid.x": launch.programs,
            "%nctaid.y": 1,
            "%nctaid.z": 1,
            "global_smem": SHARED_START,
        }
        self.registers = {
            name: np.full(self.threads, value, np.uint32) for name, value in special.items()
        }
        self.executing = None  # a mask of the threads that run this instruction; None for all

    @property
    def selected(self):
        """An index for the executing threads."""
        return slice(None) if self.executing is None else self.executing

    def get(self, name, ptx_type):
        values = self.registers.get(name)
        if values is None:
            if name[0] == "!":
                return ~self.get(name[1:], ptx_type)
            return constant(UNINITIALISED if name[0] == "%" else name, ptx_type, self.threads)
        dtype = dtype_of(ptx_type)
        if values.dtype == dtype:
            return values
        return values.astype(unsigned(dtype.itemsize), copy=False).view(dtype)

    def get_all(self, names, ptx_type):
        return [self.get(name, ptx_type) for name in names]

    def set(self, name, values):
        if name == "_":
            return
        held_as = "pred"
        if values.dtype != bool:
            size = REGISTER_BYTES.get(name.rstrip("0123456789"), values.itemsize)
            if values.dtype.kind == "f":
                values = values.view(unsigned(values.itemsize))
            # A signed value that is narrower than its register is sign-extended.
            values, held_as = values.astype(unsigned(size), copy=False), f"b{8 * size}"
        if self.executing is not None:
            values = np.where(self.executing, values, self.get(name, held_as))
        self.registers[name] = values

    def run(self, program, handlers):
        """Where threads diverge, those at the earliest instruction go on until the rest rejoin."""
        end, position, active = len(program.instructions), 0, None
        parked = {}  # threads that wait, by their next instruction
        while position < end:
            instruction = program.instructions[position]
            position += 1
            if self._choose_threads(instruction.guard, active):
                if instruction.opcode not in ("bra", "ret"):
                    self._execute(instruction, handlers)
                else:
                    is_return = instruction.opcode == "ret"
                    target = end if is_return else program.labels[instruction.operands[0]]
                    if self.executing is None:
                        position = target
                    else:
                        parked[target] = parked.get(target, False) | self.executing
                        active = ~self.executing if active is None else active & ~self.executing
            if parked and (min(parked) <= position or not active.any()):
                if active.any():
                    parked[position] = parked.get(position, False) | active
                position = min(parked)
                active = parked.pop(position)
                active = None if active.all() else active

    def _choose_threads(self, guard, active):
        """Set `executing`, and say whether any thread is."""
        self.executing = active
        if guard is None:
            return True
        chosen = self.get(guard, "pred") if active is None else active & self.get(guard, "pred")
        self.executing = None if chosen.all() else chosen
        return chosen.any()

    def _execute(self, instruction, handlers):
        if instruction.opcode not in handlers:
            raise Fault(f"unknown instruction: {instruction.text}")
        try:
            handlers[instruction.opcode](self, instruction)
        except Exception as error:
            error.add_note(f"at {instruction.text:.200}")
            raise
