"""Tensors that say they are on one of two GPUs, and hold real values on the host.

Unlike torch's fake tensors they can run code that depends on data. As on a GPU, mixing devices
and `.numpy()` raise, and so does waiting for a result while a CUDA graph is being captured.
"""

import contextlib
import threading
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPIES = {aten.copy_, aten._to_copy}
# Their results' values or shapes are needed on the host.
WAITING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.allclose,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution}


class _State(threading.local):
    device = 0
    capturing = False


state = _State()


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"PretendTensor({self.host!r}, {self.device})"

    def __deepcopy__(self, memo):
        return PretendTensor(self.host.clone(), self.device)

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        _wait("tolist")
        return self.host.tolist()

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


class _Factories(TorchDispatchMode):
    """Catches the calls that have no pretend tensor yet, such as `torch.ones(3, device="cuda")`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _wait(cause):
    if state.capturing:
        raise RuntimeError(f"{cause} waits for the GPU during CUDA graph capture")


def _dispatch(operator, args, kwargs):
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    gpus = {tensor.device for tensor in tensors if isinstance(tensor, PretendTensor)}
    asked = kwargs.get("device")
    if not gpus and (asked is None or asked.type != "cuda"):
        return operator(*args, **kwargs)
    device = asked or next(iter(gpus))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", state.device)
    _check_as_a_gpu_would(operator.overloadpacket, args, kwargs, tensors, device)

    host_args, host_kwargs = tree_map_only(PretendTensor, lambda t: t.host, (args, kwargs))
    if asked and asked.type == "cuda":
        host_kwargs["device"] = torch.device("cpu")
    result = _compute(operator, host_args, host_kwargs)
    changes_shape = torch.Tag.inplace_view in operator.tags
    if operator._schema.is_mutable and not changes_shape:
        return kwargs.get("out", args[0])
    if device.type != "cuda":
        return result
    result = tree_map_only(torch.Tensor, lambda host: PretendTensor(host, device), result)
    return return_and_correct_aliasing(operator, args, kwargs, result) if changes_shape else result


def _check_as_a_gpu_would(operation, args, kwargs, tensors, device):
    if operation in COPIES:
        if any(t.device != device for t in tensors) and not kwargs.get("non_blocking", args[2:]):
            _wait("a copy")
        return
    if operation in WAITING:
        _wait(operation.__name__)
    if operation in INDEXING and args[0].is_cuda:
        indices = [index for index in args[1] if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            _wait("indexing")
        tensors = [t for t in tensors if t.is_cuda or not any(t is index for index in indices)]
    devices = {str(tensor.device) for tensor in tensors if tensor.is_cuda or tensor.ndim}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but got {devices}")


def _compute(operator, args, kwargs):
    """16-bit products are summed in float32, as tensor cores sum them, and far sooner on a CPU."""
    if operator is aten._softmax.default and args[2]:  # from 16 bits to 32, which a CPU lacks
        return operator(args[0].float(), args[1], False)
    if operator.overloadpacket not in PRODUCTS or "out" in kwargs or args[0].element_size() != 2:
        return operator(*args, **kwargs)
    dtype = args[0].dtype
    if any(isinstance(arg, torch.Tensor) and arg.dtype != dtype for arg in args):
        raise RuntimeError(f"{operator} expected all of its operands to be {dtype}")
    if operator is aten.mm.dtype:
        operator, (*args, dtype) = aten.mm.default, args
    return operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs).to(dtype)


def _with_host_attention(attention):
    """torch picks a fused attention by asking the real GPU."""

    def attend(*tensors, **options):
        if not isinstance(tensors[0], PretendTensor):
            return attention(*tensors, **options)
        args, kwargs = tree_map_only(
            PretendTensor,
            lambda t: t.host.float() if t.is_floating_point() else t.host,
            (tensors, options),
        )
        return PretendTensor(attention(*args, **kwargs).to(tensors[0].dtype), tensors[0].device)

    return attend


@contextlib.contextmanager
def _state_of(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def _index_of(device):
    return device if isinstance(device, int) else torch.device(device).index


def install(driver):
    # Both look for a real GPU when they are imported.
    import torch._dynamo
    import torchvision  # noqa: F401

    def nothing(*args, **kwargs):
        pass

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: state.device,
        "device": lambda device: _state_of("device", _index_of(device)),
        "get_device_capability": lambda device=None: driver.capability,
        "get_device_properties": lambda device=None: driver.properties(),
        "is_bf16_supported": lambda *args, **kwargs: True,
        "graph": lambda graph: _state_of("capturing", True),
        "is_current_stream_capturing": lambda: state.capturing,
        **dict.fromkeys(("_lazy_init", "synchronize", "empty_cache", "manual_seed_all"), nothing),
        # For the benchmark's own logic. A replay runs nothing, and no memory is counted.
        "CUDAGraph": type("CUDAGraph", (), {"replay": nothing}),
        "stream": nullcontext,
        **dict.fromkeys(("current_stream", "reset_peak_memory_stats"), nothing),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), lambda device=None: 0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    driver.triton.get_current_device = torch.cuda.current_device
    functional = torch.nn.functional
    functional.scaled_dot_product_attention = _with_host_attention(
        functional.scaled_dot_product_attention
    )
    torch.backends.cudnn.enabled = False
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    _Factories().__enter__()
