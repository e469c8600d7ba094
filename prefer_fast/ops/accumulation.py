"""Make torch's products sum in true float32, whatever the program around us has allowed.

cuDNN uses TF32 by default, and cuBLAS may add up 16-bit products in 16 bits. The only switches
are global, so each is changed just while some thread needs it, and then put back.
"""

import threading
from typing import Any

import torch


class _Switch:
    def __init__(self, owner: Any, name: str, exact: object) -> None:
        self.owner, self.name, self.exact = owner, name, exact
        self.users = 0
        self.displaced: object = None

    def hold(self) -> None:
        self.users += 1
        value = getattr(self.owner, self.name)
        if value not in (self.exact, "none"):
            self.displaced = value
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
_NO_SWITCHES = _Switches()


def exact_products(device: torch.device, dtype: torch.dtype = torch.float32) -> _Switches:
    """A context in which matrix products of this type round neither operands nor partial sums."""
    return _PRODUCTS.get((device.type, dtype), _NO_SWITCHES)


def exact_convolutions(device: torch.device) -> _Switches:
    """The same for float32 convolutions."""
    return _CONVOLUTIONS[device.type]
