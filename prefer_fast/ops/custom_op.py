"""Let torch.compile and tracers treat an operation as one node, at no cost outside of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Operation = Callable[..., list[Tensor]]


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def custom_op(shapes: Operation) -> Callable[[Operation], Operation]:
    """Register a function as a custom operator, whose empty outputs `shapes` makes.

    Eager calls skip the dispatcher, which costs more than a small kernel does.
    """

    def register(function: Operation) -> Operation:
        name = f"prefer_fast::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(shapes)

        def call(*arguments: Any) -> list[Tensor]:
            return (operator if is_traced() else function)(*arguments)

        return call

    return register
