"""The operations inside someone else's program: compiled, threaded, under autocast or autograd."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import prefer_fast as pf
from prefer_fast.classifier.head import Head
from tests.ops.support import (
    DEVICE,
    REAL_GPU,
    assert_topk,
    exact_logits,
    prompts,
    random_mask,
    unit,
)

# Without a GPU there is no code to generate, so tracing and the fake shapes are the whole test.
COMPILER = "inductor" if REAL_GPU else "aot_eager"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [None, "sparse"])
def test_scoring_compiles_to_one_graph_for_all_batches(backend, layout):
    weights, mask = unit(40, 32, dtype=torch.float16, seed=1), random_mask(40, 32, 0.5)
    if layout:
        weights = pf.pack_weights(weights, dtype=torch.int8, layout=layout)

    def classify(images):
        answer = pf.masked_topk(images, weights, mask, k=3, backend=backend)
        return *answer, pf.masked_logits(images, weights, backend=backend) * 2

    torch.compiler.reset()
    compiled = torch.compile(classify, fullgraph=True, dynamic=True, backend=COMPILER)
    assert_same(compiled(unit(2, 32)), classify(unit(2, 32)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(unit(5, 32)), classify(unit(5, 32)))


def test_the_head_compiles_to_one_graph(backend):
    weights = pf.pack_weights(unit(40, 32, seed=1), random_mask(40, 32, 0.1), layout="sparse")
    head = Head(weights, unit(32, seed=2), 10.0, -1.0, backend)
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend=COMPILER)
    for batch in (2, 40):
        assert_same(compiled(3 * unit(batch, 32)), head(3 * unit(batch, 32)))


@pytest.mark.parametrize(
    ("method", "keep"), [("stable", None), ("paper", 0.25), ("zero-shot", None)]
)
def test_selection_compiles_to_one_graph(backend, method, keep):
    def choose(text, domains):
        selection = pf.select_channels(text, domains, method, keep, backend=backend)
        return *selection, pf.channel_scores(text, domains, backend=backend)

    torch.compiler.reset()
    inputs = prompts(3, 4, 32)
    assert_same(torch.compile(choose, fullgraph=True, backend=COMPILER)(*inputs), choose(*inputs))


@pytest.mark.parametrize("classes", [3, 40])
def test_operators_describe_their_outputs_truly(backend, classes):
    operands = (unit(2, 32), unit(classes, 32, dtype=torch.float16), None, None, None)
    pf.masked_logits(*operands[:2])  # the operators are registered on first use
    operators = torch.ops.prefer_fast
    for operator, arguments in [
        (operators.masked_topk, (*operands, 5, 100.0, None, None, False)),
        (operators.masked_logits, operands),
        (operators.select_channels, (*prompts(3, 2, 8), "stable", None, "chord", "combined")),
    ]:
        checks = torch.library.opcheck(
            operator, (*arguments, backend), test_utils="test_faketensor"
        )
        assert set(checks.values()) == {"SUCCESS"}


def test_threads_get_their_own_answers(backend):
    weights, batches = unit(600, 16, seed=9), [unit(2, 16, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda images: pf.masked_topk(images, weights, backend=backend), batches)
    for images, answer in zip(batches, answers, strict=True):
        assert_topk(answer, exact_logits(images, weights), 5)


def test_autocast_and_autograd_change_nothing(backend):
    images, weights = unit(2, 32), unit(9, 32, seed=1)
    expected = pf.masked_topk(images, weights, backend=backend)
    with torch.autocast(DEVICE, torch.bfloat16):
        answer = pf.masked_topk(images.requires_grad_(), weights, backend=backend)
    assert_same(answer, expected)
    assert not answer.logits.requires_grad
