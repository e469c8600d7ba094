"""PTX text to a list of instructions."""

import re
from functools import cache
from typing import NamedTuple


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    """`@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1 + 8]` has the modifiers global, v2 and b32."""

    guard: str | None
    opcode: str
    modifiers: list[str]
    operands: list  # each a name or a constant, a list of those, or an Address
    text: str

    @property
    def type(self):
        return self.modifiers[-1]


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


def parameter_sizes(ptx):
    """The bytes of each of the kernel's parameters."""
    declarations = ptx[ptx.index(".entry") :].partition(")")[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declarations)]


@cache
def parse(ptx):
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 : ptx.index("$L__func_end0")]
    body = re.sub(r"//.*|^\s*\.loc.*", "", body, flags=re.MULTILINE)
    instructions, labels = [], {}
    for statement in map(str.strip, body.split(";")):
        # Labels, and the braces around inline assembly, come before an instruction.
        while prefix := re.match(r"([$\w]+):(?!:)\s*|[{}]\s*", statement):
            if prefix[1]:
                labels[prefix[1]] = len(instructions)
            statement = statement[prefix.end() :]
        if statement and not statement.startswith("."):
            instructions.append(_instruction(statement))
    return Program(instructions, labels)


def _instruction(text):
    guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
    opcode, *modifiers = name.split(".")
    operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
    return Instruction(guard, opcode, modifiers, list(map(_operand, operands)), text)


def _operand(text):
    if text.startswith("{"):
        return [name.strip() for name in text[1:-1].split(",")]
    if text.startswith("["):
        base, *offsets = text[1:-1].replace(" ", "").split("+")
        return Address(base, sum(int(offset, 0) for offset in offsets))
    return text
