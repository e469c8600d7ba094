"""What only a GPU can show: scale, streams, graphs, memory and the tall tiles at full speed."""

import pytest
import torch

from prefer_fast.classifier.head import Head
from prefer_fast.ops import (
    channel_scores,
    masked_logits,
    masked_topk,
    pack_weights,
    select_channels,
)
from prefer_fast.ops.reference import formulas
from tests.ops.support import (
    REAL_GPU,
    assert_close,
    assert_topk,
    exact_logits,
    prompts,
    random_mask,
    unit,
)

pytestmark = pytest.mark.skipif(not REAL_GPU, reason="needs a CUDA GPU")
HALF = torch.float16


@pytest.fixture(scope="module")
def vocabulary():
    return unit(100_003, 512, dtype=HALF, seed=1)


def need_gigabytes(count):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < count << 30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


@pytest.mark.parametrize(
    ("batch", "k", "options"),
    [
        (1, 5, {}),
        (50, 100, {}),
        (300, 5, {}),
        (1100, 5, {}),
        (300, 5, {"dtype": torch.bfloat16}),
        (300, 5, {"dtype": torch.float32}),
        (300, 5, {"dtype": torch.int8}),
        (300, 5, {"layout": "sparse"}),
    ],
)
@pytest.mark.usefixtures("poisoned_memory")
def test_large_vocabularies_give_the_same_right_bits(vocabulary, batch, k, options):
    images, weights = unit(batch, 512), pack_weights(vocabulary, **options)
    answer = masked_topk(images, weights, k=k)
    assert_topk(answer, exact_logits(images, weights), k)
    for _ in range(5):
        assert all(map(torch.equal, masked_topk(images, weights, k=k), answer))


@pytest.mark.parametrize("batch", [3, 600])
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_auto_logits_with_and_without_a_mask(vocabulary, batch, dtype):
    images, weights = unit(batch, 512, dtype=dtype), vocabulary[:999]
    for mask in (None, random_mask(999, 512, 0.5)):
        logits = masked_logits(images, weights, mask)
        assert logits.dtype == dtype
        assert_close(logits, exact_logits(images, weights, mask), 5e-4 if dtype == HALF else 4e-6)


@pytest.mark.parametrize("classes", [345, 100_003])
def test_graph_capture_which_forbids_waiting_and_other_streams(vocabulary, classes):
    images, weights, embeddings = unit(20, 512), vocabulary[:classes], prompts(3, 30, 512)
    head = Head(pack_weights(weights), unit(512, seed=2), 100.0)

    def work():
        return masked_topk(images, weights), head(images), select_channels(*embeddings)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    images.copy_(unit(20, 512, seed=7))
    embeddings[0].neg_()
    graph.replay()
    torch.testing.assert_close(captured, work(), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(vocabulary):
    images, weights = unit(3, 512).to("cuda:1"), vocabulary.to("cuda:1")
    for _ in range(2):
        assert_topk(masked_topk(images, weights), exact_logits(images, weights), 5)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("batch", [16, 256, 4096, 70_000])
def test_extra_memory_is_small_and_bounded(vocabulary, batch):
    images = unit(batch, 512, dtype=HALF)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    answer = masked_topk(images, vocabulary)
    extra = torch.cuda.max_memory_allocated() - before
    assert extra < min(batch * len(vocabulary) * 2 / 8, 300e6)
    last = answer._make(tensor[-9:] for tensor in answer)
    assert_topk(last, exact_logits(images[-9:], vocabulary), 5)


def test_weights_and_logits_past_two_billion_elements():
    need_gigabytes(12)
    images, weights = (
        unit(520, 512, dtype=HALF),
        torch.zeros(4_300_000, 512, dtype=HALF, device="cuda"),
    )
    weights[-520:] = images
    expected = torch.arange(len(weights) - 520, len(weights), device="cuda")
    assert torch.equal(masked_topk(images, weights).indices[:, 0], expected)
    logits = masked_logits(images, weights, backend="triton")
    assert_close(logits[:, -520:], exact_logits(images, images), 1e-3)


def test_domains_past_two_billion_elements():
    need_gigabytes(8)
    text, domains = prompts(100, 30, 512, HALF)
    many = text.repeat(1410, 1), domains.repeat(1410, 1, 1)
    assert_close(
        channel_scores(*many)[-100:], formulas.scores(text.double(), domains.double()), 1e-6
    )
    few, selection = select_channels(text, domains), select_channels(*many)
    assert_close(selection.centre, few.centre, 1e-5)
    assert (selection.mask[-100:] != few.mask).float().mean() < 1e-3


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_cublas_sums_in_float32_whatever_the_program_allows(set_switch, dtype, backend):
    set_switch(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    set_switch(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    # Few outputs and many channels, so that cuBLAS wants to split the sum.
    images, weights = unit(16, 8192, dtype=dtype), unit(64, 8192, dtype=dtype, seed=1)
    logits = masked_logits(images, weights, backend=backend).double()
    rounding = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(logits, exact_logits(images, weights), rtol=rounding, atol=3e-7)
