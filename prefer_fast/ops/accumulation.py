"""Make torch's products sum in true float32, whatever the program around us has allowed.

cuDNN uses TF32 by default, and cuBLAS may add up 16-bit products in 16 bits. The only switches
are global, so each is changed just while some thread needs it, and then put back.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_NOTHING = nullcontext()


class _Switch:
    def __init__(self, owner: Any, name: str, exact: object) -> None:
        self.owner, self.name, self.exact = owner, name, exact
        self.users = 0
        self.displaced: object = None
        self.ever_changed = False

    def is_needed(self) -> bool:
        # In this order, an exact value cannot be one that another thread is about to put back.
        return getattr(self.owner, self.name) not in (self.exact, "none") or self.ever_changed

    def hold(self) -> None:
        self.users += 1
        value = getattr(self.owner, self.name)
        if value not in (self.exact, "none"):
            self.displaced, self.ever_changed = value, True
            setattr(self.owner, self.name, self.exact)

    def release(self) -> None:
        self.users -= 1
        if self.users or self.displaced is None:
            return
        # A precision reads the same whether it was set or inherited, and should go on inheriting.
        if isinstance(self.displaced, str):
            setattr(self.owner, self.name, "none")
        if getattr(self.owner, self.name) != self.displaced:
            setattr(self.owner, self.name, self.displaced)
        self.displaced = None


class _Switches:
    """A context manager that threads may enter and leave in any order."""

    def __init__(self, *switches: _Switch) -> None:
        self._switches, self._lock = switches, threading.Lock()

    def if_needed(self) -> AbstractContextManager[None]:
        """Taking the lock would add a tenth to the time of a small product."""
        return self if any(map(_Switch.is_needed, self._switches)) else _NOTHING

    def __enter__(self) -> None:
        with self._lock:
            for switch in self._switches:
                switch.hold()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            for switch in self._switches:
                switch.release()


def _ieee(owner: Any) -> _Switches:
    return _Switches(_Switch(owner, "fp32_precision", "ieee"))


_backends: Any = torch.backends
_cublas = _backends.cuda.matmul
_PRODUCTS = {
    ("cpu", torch.float32): _ieee(_backends.mkldnn.matmul),
    ("cuda", torch.float32): _ieee(_cublas),
    ("cuda", torch.bfloat16): _Switches(
        _Switch(_cublas, "allow_bf16_reduced_precision_reduction", False)
    ),
    ("cuda", torch.float16): _Switches(
        _Switch(_cublas, "allow_fp16_reduced_precision_reduction", False),
        _Switch(_cublas, "allow_fp16_accumulation", False),
    ),
}
_CONVOLUTIONS = {"cpu": _ieee(_backends.mkldnn.conv), "cuda": _ieee(_backends.cudnn.conv)}


def exact_products(
    device: torch.device, dtype: torch.dtype = torch.float32
) -> AbstractContextManager[None]:
    """A context in which matrix products of this type round neither operands nor partial sums."""
    switches = _PRODUCTS.get((device.type, dtype))
    return switches.if_needed() if switches else _NOTHING


def exact_convolutions(device: torch.device) -> AbstractContextManager[None]:
    """The same for float32 convolutions."""
    return _CONVOLUTIONS[device.type].if_needed()
