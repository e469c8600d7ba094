"""The second top-k kernel: descend from tiles to groups to classes, one image a program.

The k best classes lie in the k best groups, and those in the k best tiles, so each level looks
only at the children of the k winners above it. Ranges are contiguous, so this holds for ties too.

With k = 2, two groups to a tile and two classes to a group:

    tile maxima      7               9               3           tiles 1 and 0 win
    group maxima     7       2       9       8                   groups 2 and 3 win
    logits                           9   4   1   8               classes 4 and 7 win
"""

import triton
import triton.language as tl

from prefer_kernels.gpu.ordering import NO_KEY, absorb, key_index, make_keys
from prefer_kernels.gpu.products import tile_logits
from prefer_kernels.gpu.softmax import LOWEST, absorb_partials, store_answer


@triton.jit(do_not_specialize=["k"])
def finish_kernel(
    images_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    centre_logits_ptr: tl.tensor,
    best_indices_ptr: tl.tensor,
    best_logits_ptr: tl.tensor,
    probabilities_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    classes: tl.tensor,
    k: tl.tensor,
    logits_at: tl.tensor,
    peaks_at: tl.tensor,
    totals_at: tl.tensor,
    row_size: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCAN_BLOCK_N: tl.constexpr,
    GROUP: tl.constexpr,
    STORE_LOGITS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    RANKED: tl.constexpr = 8 * BLOCK_N  # stored values ranked in one step
    tiles = tl.cdiv(classes, SCAN_BLOCK_N)
    image = tl.program_id(0)
    row_ptr = workspace_ptr + image.to(tl.int64) * row_size
    centre_logit = 0.0 if centre_logits_ptr is None else tl.load(centre_logits_ptr + image)
    total = _softmax_total(row_ptr + peaks_at, row_ptr + totals_at, tiles, scale, RANKED)

    # Levels 0, 1 and 2 are tiles, groups and kept logits. Start at the finest that is short.
    groups = tl.cdiv(classes, GROUP)
    level = tl.where((groups <= RANKED) | (tiles <= k), 1, 0)
    if STORE_LOGITS:
        level = tl.where(classes <= tl.maximum(RANKED, k * GROUP), 2, level)
    first_level = level
    parents = tl.zeros([K], tl.int32)
    parent_count = 1
    best = tl.full([1, K], NO_KEY, tl.int64)
    # A loop at run time, so that the sorting network is compiled once.
    while level < (3 if STORE_LOGITS else 2):
        source_ptr = row_ptr + _at_level(level, peaks_at, 0, logits_at)
        count = _at_level(level, tiles, groups, classes)
        fan = tl.where(
            level == first_level, count, _at_level(level, tiles, SCAN_BLOCK_N // GROUP, GROUP)
        )
        best = tl.full([1, K], NO_KEY, tl.int64)
        start = 0
        while start < parent_count * fan:
            children = _children(parents, parent_count, fan, count, start, RANKED)[None, :]
            stored = tl.load(source_ptr + children, children < count, 0.0)
            best = absorb(best, make_keys(stored, children, children < count), k)
            start += RANKED
        parents = tl.reshape(key_index(best), [K])
        parent_count = tl.minimum(k, count)
        level += 1

    if not STORE_LOGITS:
        weights = (values_ptr, indices_ptr, scales_ptr, mask_ptr)
        best = tl.full([1, K], NO_KEY, tl.int64)
        start = 0
        while start < parent_count * GROUP:
            columns = _children(parents, parent_count, GROUP, classes, start, BLOCK_N)
            rescored = tile_logits(
                images_ptr, weights, image, image + 1, columns, classes, F, SLOTS, BLOCK_M, BLOCK_K
            )
            logits = tl.sum(rescored, 0, keep_dims=True)  # only the first row is not zero
            best = absorb(best, make_keys(logits, columns[None, :], columns[None, :] < classes), k)
            start += BLOCK_N

    outputs = (best_indices_ptr, best_logits_ptr, probabilities_ptr, normalisers_ptr)
    rows = tl.full([1, 1], image, tl.int32)
    store_answer(outputs, rows, image + 1, best, total, centre_logit, k, scale, bias)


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
    peaks_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    RANKED: tl.constexpr,
) -> tl.tensor:
    """The total, [1, 1], of all tiles, relative to the highest peak."""
    peak = tl.full([1, 1], LOWEST, tl.float32)
    total = tl.zeros([1, 1], tl.float32)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, RANKED)[None, :]
        peaks = tl.load(peaks_ptr + tile, tile < tiles, LOWEST)
        totals = tl.load(totals_ptr + tile, tile < tiles, 0.0)
        peak, total = absorb_partials(peak, total, peaks, totals, scale)
        start += RANKED
    return total
