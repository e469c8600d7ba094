"""Inputs for the tests, and the float64 maths that results are held to."""

from importlib.util import find_spec

import torch

from prefer_fast.ops import PackedWeights
from tests import simulator

# With a GPU the same tests run natively; without one, in Triton's interpreter.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REAL_GPU = DEVICE == "cuda" and not simulator.PRETEND
COMPILED = DEVICE == "cuda" or bool(simulator.ARCHITECTURE)
IS_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# The simulator is for Triton's kernels, and has nothing to add to Numba's.
NUMBA = IS_X86 and not COMPILED
BACKENDS = ["torch", *["triton"] * bool(find_spec("triton")), *["numba"] * NUMBA]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def unit(*shape, dtype=torch.float32, seed=0):
    vectors = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.normalize(vectors, dim=-1).to(DEVICE, dtype)


def random_mask(classes, channels, share, seed=0):
    draws = torch.rand(classes, channels, generator=torch.Generator().manual_seed(seed))
    return (draws < share).to(DEVICE)


def prompts(classes, domains, channels, dtype=torch.float32, seed=0):
    """Like CLIP's text embeddings: a shared direction, a class's own, and a domain's small part."""
    text = unit(channels, seed=seed) + unit(classes, channels, seed=seed + 1)
    imagined = text[:, None] + unit(classes, domains, channels, seed=seed + 2)
    return [torch.nn.functional.normalize(x, dim=-1).to(dtype) for x in (text, imagined)]


def exact_logits(images, weights, mask=None):
    """float64 [B, C], from images rounded to the type of the weights."""
    images = images.to(torch.float16 if weights.dtype == torch.int8 else weights.dtype)
    matrix = (weights.dense() if isinstance(weights, PackedWeights) else weights).double()
    return images.double() @ (matrix if mask is None else matrix.where(mask, 0)).T


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def assert_topk(answer, logits, k, scale=100.0):
    """Near-ties may fall either way, so indices are judged by the true logits they point at."""
    scaled, k = logits * scale, min(k, logits.shape[1])
    tolerance = 4e-6 * scale + 1e-6
    assert answer.indices.dtype == torch.int64
    assert {tensor.dtype for tensor in answer[1:]} == {torch.float32}
    assert (answer.indices.sort(1).values.diff(dim=1) > 0).all()
    assert (answer.logits.diff(dim=1) <= 0).all()
    assert_close(answer.logits, scaled.topk(k).values, tolerance)
    assert_close(answer.logits, scaled.gather(1, answer.indices), tolerance)
    assert_close(answer.log_normaliser, scaled.logsumexp(1), tolerance)
    expected = scaled.log_softmax(1).gather(1, answer.indices).exp()
    torch.testing.assert_close(
        answer.probabilities.double(), expected, rtol=2 * tolerance, atol=1e-30
    )
