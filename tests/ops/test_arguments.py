"""What the tensor API accepts, and what it says about the rest."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from prefer_fast import PreferError, ops
from tests.ops.support import prompts, unit

IMAGES, WEIGHTS, DOMAINS = torch.ones(2, 8), torch.ones(3, 8), torch.ones(3, 4, 8)
SUMMARY = ops.Summary(WEIGHTS, WEIGHTS)


def choose(*arguments, **options):
    return ops.select_channels(WEIGHTS, DOMAINS, *arguments, **options)


REFUSALS = {
    "shape .B, F.": lambda: ops.masked_topk(IMAGES[0], WEIGHTS),
    "tensor or a NumPy array": lambda: ops.masked_topk([[1.0] * 8], WEIGHTS),
    "must hold numbers": lambda: ops.masked_topk(np.array([["a"]]), WEIGHTS),
    "float32, float16 or bfloat16": lambda: ops.masked_topk(IMAGES.long(), WEIGHTS),
    "7 channels but weights have 8": lambda: ops.masked_logits(IMAGES[:, 1:], WEIGHTS),
    "at least one class": lambda: ops.masked_logits(IMAGES, WEIGHTS[:0]),
    "1 to 8192 channels": lambda: ops.pack_weights(torch.ones(1, 8193)),
    "one device": lambda: ops.masked_logits(IMAGES.to("meta"), WEIGHTS),
    "mask must be bool": lambda: ops.masked_logits(IMAGES, WEIGHTS, WEIGHTS),
    "mask has shape": lambda: ops.masked_logits(IMAGES, WEIGHTS, IMAGES > 0),
    "k must be .* got 0": lambda: ops.masked_topk(IMAGES, WEIGHTS, k=0),
    "k must be .* got 2.5": lambda: ops.masked_topk(IMAGES, WEIGHTS, k=2.5),
    "scale must be .* got -1": lambda: ops.masked_topk(IMAGES, WEIGHTS, scale=-1),
    "scale must be .* got nan": lambda: ops.masked_topk(IMAGES, WEIGHTS, scale=float("nan")),
    "scale must be .* got Tensor": lambda: ops.masked_topk(IMAGES, WEIGHTS, scale=WEIGHTS),
    "backend must be": lambda: ops.masked_topk(IMAGES, WEIGHTS, backend="cuda"),
    "triton back end cannot run": lambda: ops.resolve_backend("triton", "meta"),
    "to match class_embeddings": lambda: ops.channel_scores(WEIGHTS, DOMAINS[1:]),
    "at least one domain": lambda: ops.channel_scores(WEIGHTS, DOMAINS[:, :0]),
    "method must be": lambda: choose("best"),
    "only 8 channels": lambda: choose(keep=9),
    "keep must be .* got 1.5": lambda: choose(keep=1.5),
    "keep must be .* got True": lambda: choose(keep=True),
    "keep does not apply": lambda: choose("ensemble", 2),
    "keep replaces the elbow": lambda: choose("paper", 2, elbow="kneed"),
    "elbow applies to": lambda: choose(elbow="kneed"),
    "score applies to": lambda: choose(score="variance"),
    "not made for the ensemble": lambda: ops.select(SUMMARY, ops.Rule("ensemble")),
    "centre applies to": lambda: ops.select(SUMMARY, ops.Rule("paper"), centre=WEIGHTS[0]),
    "centre must have shape": lambda: ops.select(SUMMARY, ops.Rule(), centre=WEIGHTS[0, 1:]),
    "dtype must be": lambda: ops.pack_weights(WEIGHTS, dtype=torch.int32),
    "layout must be": lambda: ops.pack_weights(WEIGHTS, layout="csr"),
    "too large for torch.float16": lambda: ops.pack_weights(WEIGHTS * 1e6, dtype=torch.float16),
    "cat needs": lambda: ops.PackedWeights.cat([]),
    "merge_topk needs": lambda: ops.merge_topk([], 1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_get_one_line(message):
    with pytest.raises(PreferError, match=message) as refusal:
        REFUSALS[message]()
    assert "\n" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "ensemble"}, {"method": "paper"}, {"method": "paper", "score": "variance"}],
    ids=str,
)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("which", [0, 1], ids=["class", "domain"])
def test_embeddings_that_are_not_finite_are_refused(backend, options, value, which):
    inputs = prompts(2, 3, 77)
    inputs[which].view(-1)[-1] = value
    with pytest.raises(PreferError, match="not finite"):
        ops.select_channels(*inputs, **options, backend=backend)


@pytest.mark.filterwarnings("error")
def test_numpy_arrays_of_any_kind():
    images, weights = unit(2, 8).cpu(), unit(5, 8, seed=1).cpu()
    frozen = weights.numpy().copy()
    frozen.flags.writeable = False
    expected = ops.masked_topk(images, weights, k=2, scale=2.0)
    for array in (frozen, frozen.astype(">f8"), frozen[::-1].copy()[::-1]):
        answer = ops.masked_topk(images.numpy(), array, k=np.int64(2), scale=np.float32(2))
        assert torch.equal(answer.logits, expected.logits)


@pytest.mark.parametrize(
    ("preamble", "cause"),
    [("sys.modules['triton'] = None", "Triton is not installed"), ("", "TRITON_INTERPRET=1")],
)
def test_where_triton_cannot_run_pytorch_still_does(preamble, cause):
    script = f"""
import sys, torch
sys.path.append('kernels')
{preamble}
import prefer_fast as pf
weights = pf.select_channels(torch.eye(3), torch.eye(3)[:, None]).weights
print(pf.masked_topk(torch.eye(3), weights, k=1).indices.flatten().tolist())
pf.masked_topk(torch.eye(3), weights, backend='triton')
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).resolve().parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[0, 1, 2]\n"
    assert cause in done.stderr.splitlines()[-1]
