"""The classifier's head, whose normalisation and centre are inside the kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prefer_fast.classifier.head import Head
from prefer_fast.ops import layouts, pack_weights, scoring
from tests.ops.support import (
    COMPILED,
    DEVICE,
    FLOATS,
    assert_close,
    assert_topk,
    exact_logits,
    random_mask,
    unit,
)

on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA, real or pretended")
pytestmark = pytest.mark.usefixtures("poisoned_memory")


def packed(classes, channels, layout="dense", dtype=torch.float16, seed=1):
    mask = random_mask(classes, channels, 0.1 if layout == "sparse" else 1)
    return pack_weights(unit(classes, channels, seed=seed), mask, dtype=dtype, layout=layout)


def exactly_scalable(batch, channels, dtype=torch.float32):
    """Unit rows of sixteen ±1/4, which no back end rounds, and the same at lengths far from one."""
    signs = unit(batch, channels, seed=2)
    images = signs.sign() * (signs.abs().argsort(1).argsort(1) < 16) / 4
    lengths = 2.0 ** torch.linspace(-10, 10, batch, device=DEVICE).round()
    return images, (images * lengths[:, None]).to(dtype)


def exact_cosines(images, weights, centre):
    return exact_logits(images, weights) + (images.double() @ centre.double())[:, None]


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("batch", "classes", "channels", "k"),
    [(18, 40, 600, 5), (1, 700, 48, 5), (19, 1300, 77, 1), (2, 140, 32, 129)],
)
def test_the_head_matches_float64(backend, layout, batch, classes, channels, k):
    weights, centre = packed(classes, channels, layout), unit(channels, seed=3)
    images, embeddings = exactly_scalable(batch, channels)
    answer = Head(weights, centre, 100.0, backend=backend)(embeddings, k)
    assert_topk(answer, exact_cosines(images, weights, centre), k)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("classes", [40, 700])
def test_embeddings_are_normalised_before_they_are_rounded(backend, dtype, classes):
    weights, centre = packed(classes, 48, dtype=torch.int8), unit(48, seed=3)
    lengths = [[1e-3], [300.0]] if dtype == torch.float16 else [[1e-30], [1e30]]
    embeddings = (unit(2, 48) * torch.tensor(lengths, device=DEVICE)).to(dtype)
    images = embeddings.double() / embeddings.double().norm(dim=1, keepdim=True)
    answer = Head(weights, centre, 100.0, backend=backend)(embeddings)
    assert_close(answer.logits, 100 * exact_cosines(images, weights, centre).topk(5).values, 2e-3)


@pytest.mark.parametrize("classes", [40, 700])
@pytest.mark.parametrize("bias", [-3.0, 0.0])
def test_a_bias_gives_sigmoids(backend, classes, bias):
    weights, centre = packed(classes, 48), unit(48, seed=3)
    images, embeddings = exactly_scalable(3, 48)
    answer = Head(weights, centre, 10.0, bias, backend)(embeddings)
    logits = 10 * exact_cosines(images, weights, centre) + bias
    assert_close(answer.logits, logits.topk(5).values, 1e-5)
    assert_close(answer.probabilities, logits.topk(5).values.sigmoid(), 1e-5)
    assert_close(answer.log_normaliser, logits.logsumexp(1), 1e-5)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("classes", [40, 700])
def test_an_embedding_with_no_direction_spoils_only_its_own_row(backend, layout, classes):
    head = Head(packed(classes, 48, layout), unit(48, seed=3), 100.0, backend=backend)
    embeddings = unit(4, 48)
    clean = head(embeddings)
    embeddings[0], embeddings[1, 5], embeddings[2, 47] = 0, torch.inf, torch.nan
    answer = head(embeddings)
    assert answer.logits[:3].isnan().all()
    assert torch.equal(answer.logits[3], clean.logits[3])


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_the_head_in_several_chunks(monkeypatch, layout):
    topk = pytest.importorskip("prefer_kernels.gpu.topk")
    monkeypatch.setattr(topk, "WORKSPACE_BYTES", 1024)
    monkeypatch.setattr(topk, "plan_topk", topk.plan_topk.__wrapped__)
    weights, centre = packed(700, 80, layout), unit(80, seed=3)
    images, embeddings = exactly_scalable(131 if layout == "dense" else 35, 80)
    answer = Head(weights, centre, 100.0, backend="triton")(embeddings, 1)
    assert_topk(answer, exact_cosines(images, weights, centre), 1)


@pytest.mark.skipif(not COMPILED, reason="the interpreter runs PyTorch operations of its own")
@pytest.mark.parametrize(("batch", "classes"), [(18, 40), (18, 700)])
def test_pytorch_only_allocates(monkeypatch, batch, classes):
    monkeypatch.undo()  # the poison is a PyTorch kernel
    head = Head(packed(classes, 48), unit(48, seed=3), 100.0, backend="triton")
    embeddings, operations = unit(batch, 48), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operations.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    with Recorder():
        head(embeddings)
    assert operations == {"new_empty", "empty_like"}


@pytest.fixture
def layouts_used(monkeypatch):
    used, check = [], scoring.checked_operands
    monkeypatch.setattr(
        scoring, "checked_operands", lambda *call: used.append(call[1].layout) or check(*call)
    )
    return used


@on_cuda
def test_on_a_gpu_a_long_batch_takes_sparse_weights_as_dense(layouts_used):
    weights, centre = packed(700, 48, "sparse", torch.int8), unit(48, seed=3)
    head = Head(weights.to("cpu"), centre.cpu(), 100.0).to(DEVICE)
    images, embeddings = exactly_scalable(40, 48)
    assert_topk(head(embeddings), exact_cosines(images, weights, centre), 5)
    head.cpu()(embeddings.cpu())
    assert layouts_used == ["dense", "sparse"]
    assert sorted(head.state_dict()) == ["centre", "indices", "scales", "values"]


@on_cuda
def test_the_dense_copy_follows_a_loaded_state_dict():
    weights, centre = packed(700, 48, "sparse"), unit(48, seed=3)
    head = Head(weights, centre, 100.0)
    head.load_state_dict(head.state_dict() | {"values": -weights.values})
    images, embeddings = exactly_scalable(40, 48)
    assert_topk(head(embeddings), exact_cosines(images, weights, centre), 5)


@on_cuda
def test_a_dense_copy_that_would_fill_the_gpu_is_not_made(monkeypatch, layouts_used):
    monkeypatch.setattr(layouts, "DENSE_COPY_SHARE", 1e-9)
    Head(packed(700, 48, "sparse"), unit(48, seed=3), 100.0)(unit(40, 48))
    assert layouts_used == ["sparse"]
