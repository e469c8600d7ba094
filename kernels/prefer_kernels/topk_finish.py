"""The second top-k kernel: descend from tiles to groups to classes, one image a program.

The k best classes lie in the k best groups, and those in the k best tiles, so each level looks
only at the children of the k winners above it. Ranges are contiguous, so this holds for ties too.
"""

import triton
import triton.language as tl

from prefer_kernels.ordering import NO_KEY, absorb, key_index, make_keys
from prefer_kernels.products import tile_logits
from prefer_kernels.softmax import LOWEST, combine_partials, relative_weight, store_answer


@triton.jit(do_not_specialize=["k"])
def finish_kernel(
    images: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    workspace: tl.tensor,
    best_indices: tl.tensor,
    best_logits: tl.tensor,
    probabilities: tl.tensor,
    normalisers: tl.tensor,
    classes: tl.tensor,
    k: tl.tensor,
    logits_at: tl.tensor,
    peaks_at: tl.tensor,
    totals_at: tl.tensor,
    row_size: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    KEEP: tl.constexpr,
    K: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = 8 * COLUMNS  # stored values ranked in one step
    tiles = tl.cdiv(classes, TILE)
    image = tl.program_id(0)
    row = workspace + image.to(tl.int64) * row_size
    total = _softmax_total(row + peaks_at, row + totals_at, tiles, scale, BLOCK)

    # Levels 0, 1 and 2 are tiles, groups and kept logits. Start at the finest that is short.
    groups = tl.cdiv(classes, GROUP)
    level = tl.where((groups <= BLOCK) | (tiles <= k), 1, 0)
    if KEEP:
        level = tl.where(classes <= tl.maximum(BLOCK, k * GROUP), 2, level)
    first_level = level
    parents = tl.zeros([K], tl.int32)
    parent_count = 1
    best = tl.full([1, K], NO_KEY, tl.int64)
    # A loop at run time, so that the sorting network is compiled once.
    while level < (3 if KEEP else 2):
        source = row + _at_level(level, peaks_at, 0, logits_at)
        count = _at_level(level, tiles, groups, classes)
        fan = tl.where(level == first_level, count, _at_level(level, tiles, TILE // GROUP, GROUP))
        best = tl.full([1, K], NO_KEY, tl.int64)
        start = 0
        while start < parent_count * fan:
            children = _children(parents, parent_count, fan, count, start, BLOCK)[None, :]
            stored = tl.load(source + children, children < count, 0.0)
            best = absorb(best, make_keys(stored, children, children < count), k)
            start += BLOCK
        parents = tl.reshape(key_index(best), [K])
        parent_count = tl.minimum(k, count)
        level += 1

    if not KEEP:
        weights = (values, indices, scales, mask)
        best = tl.full([1, K], NO_KEY, tl.int64)
        start = 0
        while start < parent_count * GROUP:
            columns = _children(parents, parent_count, GROUP, classes, start, COLUMNS)
            rescored = tile_logits(images, weights, image, image + 1, columns, classes, SHAPE)
            logits = tl.sum(rescored, 0, keep_dims=True)  # only the first row is not zero
            best = absorb(best, make_keys(logits, columns[None, :], columns[None, :] < classes), k)
            start += COLUMNS

    outputs = (best_indices, best_logits, probabilities, normalisers)
    store_answer(outputs, tl.full([1, 1], image, tl.int32), image + 1, best, total, k, scale)


@triton.jit
def _at_level(
    level: tl.tensor, for_tiles: tl.tensor, for_groups: tl.tensor, for_classes: tl.tensor
) -> tl.tensor:
    return tl.where(level == 0, for_tiles, tl.where(level == 1, for_groups, for_classes))


@triton.jit
def _children(
    parents: tl.tensor,
    parent_count: tl.tensor,
    fan: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """SIZE of the parents' children, from the start-th. Past the last they are >= `count`."""
    place = start + tl.arange(0, SIZE)
    rank = place // fan
    parent = tl.gather(parents, tl.minimum(rank, parent_count - 1), 0)
    return tl.where(rank < parent_count, parent * fan + place - rank * fan, count)


@triton.jit
def _softmax_total(
    peaks: tl.tensor, totals: tl.tensor, tiles: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The total, [1, 1], of all tiles, relative to the highest peak."""
    peak = tl.full([1, 1], LOWEST, tl.float32)
    total = tl.zeros([1, 1], tl.float32)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, BLOCK)[None, :]
        more_peak, more_total = combine_partials(
            tl.load(peaks + tile, tile < tiles, LOWEST),
            tl.load(totals + tile, tile < tiles, 0.0),
            scale,
        )
        raised = tl.maximum(peak, more_peak)
        total *= relative_weight(peak, raised, scale)
        total += more_total * relative_weight(more_peak, raised, scale)
        peak = raised
        start += BLOCK
    return total
