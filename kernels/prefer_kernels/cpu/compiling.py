"""Compile each kernel once for a machine, on its first call, and keep it in a cache.

Numba's own cache misses a change in another source file, and cannot be read from a folder that is
not writable. So this file tells it which folder to use, and names that after all the sources.
"""

import hashlib
import logging
import os
import sys
from collections.abc import Callable
from functools import cache, cached_property
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, Generic, ParamSpec, TypeAlias, TypeVar

import numba
import numpy as np
import torch
from numba import types
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

log = logging.getLogger("prefer_fast")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel is compiled for the types in its annotations alone, and refuses any others.
Floats1: TypeAlias = Annotated[np.ndarray, types.float32[::1]]
Floats2: TypeAlias = Annotated[np.ndarray, types.float32[:, ::1]]
Floats3: TypeAlias = Annotated[np.ndarray, types.float32[:, :, ::1]]
Doubles3: TypeAlias = Annotated[np.ndarray, types.float64[:, :, ::1]]
Ints1: TypeAlias = Annotated[np.ndarray, types.int32[::1]]
Ints2: TypeAlias = Annotated[np.ndarray, types.int32[:, ::1]]
Ints3: TypeAlias = Annotated[np.ndarray, types.int32[:, :, ::1]]
Longs1: TypeAlias = Annotated[np.ndarray, types.int64[::1]]
Longs2: TypeAlias = Annotated[np.ndarray, types.int64[:, ::1]]
Longs3: TypeAlias = Annotated[np.ndarray, types.int64[:, :, ::1]]
Flags2: TypeAlias = Annotated[np.ndarray, types.boolean[:, ::1]]
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

# The triple, processor and features that Numba compiles for, which NUMBA_CPU_NAME can change.
_TARGET = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {flag[1:] for flag in _TARGET[2].split(",") if flag.startswith("+")}

_njit: Any = numba.njit  # its stubs lack the private options
_OPTIONS = {
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "boundscheck": False,
    "fastmath": False,
}
_KERNELS: list["Kernel[..., Any]"] = []

if hasattr(os, "register_at_fork"):  # or a child could inherit the lock, held by a lost thread
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    if device.type != "cpu":
        return f"it needs a CPU, and the device is {device}"
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return "NUMBA_DISABLE_JIT is set"
    if not {"avx2", "fma", "f16c"} <= FEATURES:
        return "Numba's target is not an x86 processor with AVX2"
    return None


def _decorator(**options: Any) -> Callable[[Function], Function]:
    options = _OPTIONS | options
    return _njit(_nrt=False, no_cpython_wrapper=True, **options)


# For functions that only kernels call. They allocate nothing, and so count no references.
helper = _decorator()
inlined = _decorator(forceinline=True)
# LLVM vectorises a sum only if it may change its order.
summing = _decorator(fastmath={"reassoc"})


class Kernel(Generic[Arguments, Result]):
    """A function that Python calls, and that runs without the GIL."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.function = function
        # This lets other kernels call it, with a copy compiled into them.
        self._inner = _njit(no_cpython_wrapper=True, **_OPTIONS)(function)
        self._numba_type_ = self._inner._numba_type_
        _KERNELS.append(self)

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return self.run(*arguments, **options)

    @cached_property
    def run(self) -> Callable[Arguments, Result]:
        dispatcher = _njit(nogil=True, **_OPTIONS)(self.function)
        dispatcher._cache = _Cache(self.function)
        parameters = signature(self.function).parameters.values()
        dispatcher.compile(tuple(_numba_type(parameter.annotation) for parameter in parameters))
        dispatcher.disable_compile()
        return dispatcher


def compile_all() -> list[Callable[..., Any]]:
    """Fill the cache, so that no later process has to compile."""
    return [kernel.run for kernel in _KERNELS]


def _numba_type(annotation: Any) -> Any:
    if hasattr(annotation, "_fields"):
        fields = list(map(_numba_type, annotation.__annotations__.values()))
        return types.BaseTuple.from_types(fields, annotation)
    return _SCALARS.get(annotation) or annotation.__metadata__[0]


@cache
def _cache_folder() -> str:
    digest = hashlib.sha256(repr((_TARGET, numba.__version__, sys.version_info[:2])).encode())
    here = Path(__file__).parent
    for source in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    usual = caches if Path(caches).is_absolute() else os.devnull
    root = os.environ.get("NUMBA_CACHE_DIR") or usual
    return str(Path(root, "prefer-fast", "kernels", digest.hexdigest()[:16]))


@cache
def _say_once(level: int, message: str) -> None:
    log.log(level, message)


class _Locator(caching._CacheLocator):
    def get_cache_path(self) -> str:
        return _cache_folder()

    def get_source_stamp(self) -> int:
        return 0  # the folder's name covers the sources

    def get_disambiguator(self) -> str:
        return "kernel"

    @classmethod
    def from_function(cls, function: object, file: object) -> "_Locator":
        return cls()


class _Cache(caching.FunctionCache):
    class _impl_class(caching.CompileResultCacheImpl):
        _locator_classes: Any = (_Locator,)

    def load_overload(self, types: object, context: object) -> object:
        # Numba's own method first imports all that compiling needs, which doubles a warm start.
        rtsys.initialize(context)
        try:
            if compiled := self._load_overload(types, context):
                return compiled
        except Exception as error:  # unpickling a damaged file raises almost any type
            log.debug("cannot read a cached kernel: %r", error)
        _say_once(logging.WARNING, "compiling the CPU kernels, once for this machine")
        return None

    def save_overload(self, types: object, compiled: object) -> None:
        try:
            self._impl.locator.ensure_cache_path()
            self.flush()  # saving reads the index first, which may be what was damaged
            super().save_overload(types, compiled)
        except OSError as error:
            _say_once(
                logging.WARNING,
                f"cannot keep the compiled kernels ({error.strerror}), so every run compiles them; "
                "set NUMBA_CACHE_DIR to a writable folder",
            )
