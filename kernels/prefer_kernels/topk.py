"""Plan and launch the top-k kernels."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from prefer_kernels import tiles
from prefer_kernels.launch import Launch
from prefer_kernels.ordering import FEW
from prefer_kernels.products import SHORT_BATCH, Weights, as_panels, rounded_early
from prefer_kernels.topk_finish import finish_kernel
from prefer_kernels.topk_scan import scan_kernel
from prefer_kernels.topk_small import small_kernel

MAX_K = 128
SMALL_CLASSES = 512
WORKSPACE_BYTES = 256 << 20
# From here on the logits are never written, whatever k is.
NEVER_KEEP_CLASSES = 1 << 16


class OnePass(NamedTuple):
    launch: Launch
    rows: int
    classes: int


class TwoPasses(NamedTuple):
    scan: Launch
    finish: Launch
    rows: int
    classes: int
    chunk: int  # images that share the workspace at a time
    class_tiles: int
    sections: tuple[int, int, int, int]  # where logits, peaks and totals start; the row's size


def masked_topk(
    images: Tensor, weights: Weights, k: int, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Indices, scaled logits, probabilities [B, k] and log normalisers [B].

    `images` is a contiguous [B, F] with B >= 1, k is at most C and MAX_K, and `scale` is positive.
    """
    plan = plan_topk(tiles.describe(images, weights), k)
    batch = images.shape[0]
    logits = images.new_empty((batch, k), dtype=torch.float32)
    indices = torch.empty_like(logits, dtype=torch.int64)
    outputs = (indices, logits, torch.empty_like(logits), logits.new_empty(batch))
    if isinstance(plan, OnePass):
        programs = -(-batch // plan.rows)
        plan.launch(programs, (images, *weights, *outputs), batch, plan.classes, k, scale)
        return outputs
    images = rounded_early(images, weights)
    workspace = logits.new_empty(min(batch, plan.chunk) * plan.sections[-1])
    if batch <= plan.chunk:
        _two_passes(plan, images, weights, workspace, outputs, k, scale)
    else:
        for part, *answers in zip(*(t.split(plan.chunk) for t in (images, *outputs)), strict=True):
            _two_passes(plan, part, weights, workspace, tuple(answers), k, scale)
    return outputs


def _two_passes(
    plan: TwoPasses,
    images: Tensor,
    weights: Weights,
    workspace: Tensor,
    outputs: tuple[Tensor, ...],
    k: int,
    scale: float,
) -> None:
    batch = images.shape[0]
    plan.scan(
        -(-batch // plan.rows) * plan.class_tiles,
        (as_panels(images, weights, plan.rows), *weights, workspace),
        *(batch, plan.classes, *plan.sections, scale),
    )
    plan.finish(
        batch,
        (images, *weights, workspace, *outputs),
        *(plan.classes, k, *plan.sections, scale),
    )


@lru_cache(1024)
def plan_topk(description: tuple[Any, ...], k: int) -> OnePass | TwoPasses:
    problem = tiles.Problem(*description)
    places = max(8, next_power_of_2(k))
    if problem.classes > SMALL_CLASSES or places > FEW.value:
        return _plan_two_passes(problem, k, places)
    tile = tiles.wide_tile(problem, max(64, next_power_of_2(problem.classes)), crowded=False)
    return OnePass(tile.launch(small_kernel, problem, K=places), tile.rows, problem.classes)


def _plan_two_passes(problem: tiles.Problem, k: int, places: int) -> TwoPasses:
    batch, classes = problem.batch, problem.classes
    # Scoring the k best groups again costs a read of their weights for every image. Where that
    # is more than an image's logits, it is cheaper to keep those.
    keep = classes < NEVER_KEEP_CLASSES and 4 * classes < 16 * k * problem.class_bytes
    keep |= classes <= SMALL_CLASSES
    # Smaller groups halve that read but double the maxima, so the batch goes in two halves.
    halved = not keep and batch >= 1024 and classes < 1 << 19
    group = 16 if keep or halved else 32

    tile = tiles.streaming_tile(problem, writes_logits=keep)
    class_tiles = cdiv(classes, tile.columns)
    logits_at = _padded(class_tiles * tile.columns // group)
    peaks_at = logits_at + (class_tiles * tile.columns if keep else 0)
    totals_at = peaks_at + _padded(class_tiles)
    row_size = totals_at + _padded(class_tiles)
    chunks = max(cdiv(batch * row_size * 4, WORKSPACE_BYTES), 2 if halved else 1)
    shared = {"GROUP": group, "KEEP": keep}
    candidates = tiles.wide_tile(problem, 8 * group, crowded=batch > SHORT_BATCH)
    return TwoPasses(
        scan=tile.launch(scan_kernel, problem, **shared),
        finish=candidates.launch(finish_kernel, problem, TILE=tile.columns, K=places, **shared),
        rows=tile.rows,
        classes=classes,
        chunk=cdiv(cdiv(batch, chunks), tile.rows) * tile.rows,
        class_tiles=class_tiles,
        sections=(logits_at, peaks_at, totals_at, row_size),
    )


def _padded(count: int) -> int:
    """Triton compiles again when an argument stops being a multiple of 16, so these never do."""
    return cdiv(count, 16) * 16
