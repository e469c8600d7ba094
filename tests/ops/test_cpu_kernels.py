"""The Numba kernels read raw memory, so every input here lies against an unreadable page."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch

from prefer_fast import ops
from tests.ops.support import (
    FLOATS,
    NUMBA,
    assert_close,
    assert_topk,
    exact_logits,
    prompts,
    random_mask,
    unit,
)

pytestmark = [
    pytest.mark.skipif(not NUMBA or sys.platform != "linux", reason="needs Linux on an x86 CPU"),
    pytest.mark.usefixtures("three_threads"),
]

# Images, classes and channels: around each vector's length, and shared by classes or by images.
SHAPES = [(1, 1, 1), (2, 15, 3), (3, 17, 63), (7, 65, 65), (13, 127, 17), (1, 4099, 131)]
SHAPES += [(35, 4161, 70), (391, 67, 129), (515, 4097, 9)]


@pytest.fixture(params=["after", "before"])
def guarded(request):
    def against_a_guard_page(tensor):
        size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        memory[:] = 255  # NaN in every float type
        for page in (0, mmap.PAGESIZE + size):
            address = ctypes.c_void_p(memory.ctypes.data + page)
            assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
        start = mmap.PAGESIZE + (size - tensor.nbytes if request.param == "after" else 0)
        inside = torch.from_numpy(memory[start : start + tensor.nbytes])
        return inside.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return against_a_guard_page


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("stored", [*FLOATS, torch.int8])
@pytest.mark.parametrize(("batch", "classes", "channels"), SHAPES)
def test_scoring(guarded, layout, stored, batch, classes, channels):
    matrix, mask = unit(classes, channels, seed=1), random_mask(classes, channels, 0.6)
    packed = ops.pack_weights(matrix, mask, dtype=stored, layout=layout)
    parts = {name: guarded(part) for name, part in packed.tensors().items()}
    weights = ops.PackedWeights.from_tensors(parts, channels, owned=batch % 5 != 0)
    images, mask = guarded(unit(batch, channels)), guarded(random_mask(classes, channels, 0.8, 1))
    logits = exact_logits(images, weights)
    assert_close(ops.masked_logits(images, weights), logits, 2e-6)
    assert_topk(ops.masked_topk(images, weights, mask), exact_logits(images, weights, mask), 5)

    best = ops.masked_topk(images, weights, scale=10.0)
    assert_close(best.logits, 10 * logits.topk(min(5, classes)).values, 2e-5)
    assert_close(best.log_normaliser, (10 * logits).logsumexp(1), 0.01)

    group_of = torch.arange(classes) % 37
    sums = logits.new_zeros(batch, min(classes, 37)).index_add_(1, group_of, (10 * logits).exp())
    best = ops.grouped_topk(images, weights, ops.group_classes(group_of), k=37, scale=10.0)
    assert_close(best.logits, sums.log().gather(1, best.indices), 2e-5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", ["paper", "stable"])
@pytest.mark.parametrize("shape", [(2, 2, 3), (5, 3, 63), (3, 7, 65), (401, 9, 517)])
def test_selection(guarded, dtype, method, shape):
    text, domains = prompts(*shape, dtype)
    ours = ops.select_channels(guarded(text), guarded(domains), method)
    theirs = ops.select_channels(text, domains, method, backend="torch")
    same = ours.mask == theirs.mask
    assert same.float().mean() > 0.999
    assert_close(ours.weights[same], theirs.weights[same], 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("classes", [70, 5000])
def test_indices_that_are_overwritten_with_nonsense_stay_inside(guarded, batch, classes):
    weights = ops.pack_weights(unit(classes, 40), random_mask(classes, 40, 0.2), layout="sparse")
    weights.indices[::2], weights.indices[1::2] = 30_000, -5
    assert ops.masked_topk(guarded(unit(batch, 40)), weights).logits.isfinite().all()


def test_a_tensor_whose_memory_is_not_its_values_is_refused():
    for odd in (torch._efficientzerotensor((2, 8)), torch._neg_view(unit(2, 8))):
        for operands in [(odd, unit(3, 8)), (unit(3, 8), odd)]:
            with pytest.raises(ValueError, match="plain tensors"):
                ops.masked_topk(*operands)
