import pytest
import torch

from prefer_fast import PreferError
from prefer_fast.ops import PackedWeights, chunks, masked_topk, pack_weights
from tests.ops.support import DEVICE, FLOATS, random_mask, unit

LAYOUTS = ["dense", "sparse"]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_ELEMENTS", 400)
    monkeypatch.setattr(chunks, "GPU_ELEMENTS", 400)


def packed(classes=20, share=0.3, seed=0, **options):
    return pack_weights(unit(classes, 64, seed=seed), random_mask(classes, 64, share), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_only_rounded(layout, dtype):
    weights = packed(dtype=dtype, layout=layout)
    assert (weights.shape, weights.dtype, weights.layout) == ((20, 64), dtype, layout)
    expected = (unit(20, 64) * random_mask(20, 64, 0.3)).to(dtype)
    assert torch.equal(weights.dense(), expected.float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_int8_is_scaled_for_each_class(layout):
    matrix = unit(6, 64) * torch.tensor([0, 1e-6, 1e-3, 1, 1e3, 1e6], device=DEVICE)[:, None]
    error = pack_weights(matrix, dtype=torch.int8, layout=layout).dense() - matrix
    assert (error.abs().amax(1) <= matrix.abs().amax(1) / 253).all()


def test_the_sparse_layout_is_as_documented():
    matrix = torch.tensor([[0, 5, 0, 7], [0, 0, 0, 0], [1, 0, 0, 0]], dtype=torch.float16)
    tensors = pack_weights(matrix, layout="sparse").tensors()
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "values": [[5, 0, 1], [7, 0, 0]],
        "indices": [[1, 0, 0], [3, 0, 0]],
    }


@pytest.mark.parametrize(
    ("kept", "layout", "size"), [(0, "sparse", 4), (8, "sparse", 32), (9, "dense", 128)]
)
def test_tight_masks_shrink_the_weights(kept, layout, size):
    mask = (torch.arange(64, device=DEVICE) < kept).expand(20, 64)
    weights = pack_weights(unit(20, 64), mask, dtype=torch.float16)
    assert (weights.layout, weights.nbytes) == (layout, 20 * size)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_tensors_and_rows_lose_nothing(layout, dtype):
    weights = packed(dtype=dtype, layout=layout)
    tensors = weights.tensors()
    again = PackedWeights.from_tensors(tensors, 64)
    assert again.tensors()["values"].data_ptr() == tensors["values"].data_ptr()
    assert torch.equal(again.to("cpu").dense(), weights.dense().cpu())
    for index in (slice(3, 11), torch.tensor([19, 0, 0, 4], device=DEVICE)):
        assert torch.equal(weights.rows(index).dense(), weights.dense()[index])


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_cat_loses_nothing(first, second, dtype):
    parts = [
        packed(9, 0.05, dtype=dtype, layout=first),
        packed(14, 0.4, 1, dtype=dtype, layout=second),
    ]
    joined = PackedWeights.cat([parts[0], parts[0].rows(slice(0, 0)), parts[1]])
    assert torch.equal(joined.dense(), torch.cat([part.dense() for part in parts]))
    assert joined.layout == (first if first == second else "dense")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("indices", lambda t: t + 60, "between 0 and 63"),
        ("indices", lambda t: t - 1, "between 0 and 63"),
        ("indices", lambda t: t.int(), "must be int16"),
        ("indices", lambda t: t[1:], "must be int16"),
        ("indices", None, "channels"),
        ("values", None, "hold values"),
        ("values", lambda t: t.double(), "cannot be"),
        ("values", lambda t: t[0], "cannot be"),
        ("values", lambda t: t[:, :0], "like the values"),
        ("values", lambda t: t.half(), "scales if"),
        ("scales", None, "scales if"),
        ("scales", lambda t: t[1:], "scales must be"),
        ("scales", lambda t: t.to("meta"), "one device"),
    ],
)
def test_damaged_tensors_are_refused(name, damage, message):
    tensors = packed(dtype=torch.int8, layout="sparse").tensors()
    original = tensors.pop(name)
    if damage:
        tensors[name] = damage(original)
    with pytest.raises(PreferError, match=message):
        PackedWeights.from_tensors(tensors, 64)


def test_weights_without_a_class_are_neither_wrapped_nor_scored():
    empty = packed().rows(slice(0, 0))
    with pytest.raises(PreferError, match="at least one class"):
        PackedWeights.from_tensors(empty.tensors(), 64)
    with pytest.raises(PreferError, match="at least one class"):
        masked_topk(unit(1, 64), empty)
