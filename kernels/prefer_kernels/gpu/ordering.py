"""Sort and rank in registers, on integer keys so that NaN and ties have one defined order."""

import triton
import triton.language as tl

# Below every real key.
NO_KEY = tl.constexpr(-(2**63))
INT32_MAX = tl.constexpr(2**31 - 1)
# Up to this many, taking one maximum after another is cheaper than a sorting network.
FEW = tl.constexpr(16)


@triton.jit
def ordinal(x: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does, with both zeros equal."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & INT32_MAX), bits)


@triton.jit
def from_ordinal(n: tl.tensor) -> tl.tensor:
    return tl.where(n < 0, -n | (-INT32_MAX - 1), n).to(tl.float32, bitcast=True)


@triton.jit
def make_keys(x: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """int64 keys that put the larger value first, and between equals the lower index."""
    keys = (ordinal(x).to(tl.int64) << 32) | (index ^ INT32_MAX).to(tl.int64)
    return tl.where(valid, keys, NO_KEY)


@triton.jit
def key_value(keys: tl.tensor) -> tl.tensor:
    return from_ordinal((keys >> 32).to(tl.int32))


@triton.jit
def key_index(keys: tl.tensor) -> tl.tensor:
    return keys.to(tl.int32) ^ INT32_MAX


@triton.jit
def _sort_bitonic_runs(keys: tl.tensor, RUN: tl.constexpr, DESCENDING: tl.constexpr) -> tl.tensor:
    """Sort each bitonic run of RUN keys in [R, N]: the first as asked, the rest alternating."""
    position = tl.arange(0, keys.shape[1])[None, :]
    descending = ((position & RUN) == 0) == DESCENDING
    for step in tl.static_range(1, 16):
        if RUN >> step > 0:
            pairs = tl.reshape(keys, [keys.numel // (RUN >> (step - 1)), 2, RUN >> step])
            # A pair's sum less one member is the other, even where the sum wraps.
            other = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)
            wants_larger = ((position & (RUN >> step)) == 0) == descending
            keys = tl.where((keys > other) == wants_larger, keys, other)
    return keys


@triton.jit
def sorted_best(keys: tl.tensor, K: tl.constexpr, DESCENDING: tl.constexpr) -> tl.tensor:
    """The K largest of each row of [R, N], in order, by a bitonic network.

    `tl.topk` sorts one way only, and `absorb` needs both.
    """
    for level in tl.static_range(1, 16):
        if K >> level > 0:
            keys = _sort_bitonic_runs(keys, 1 << level, DESCENDING)
    for _ in tl.static_range(16):
        if keys.shape[1] > K:
            winners = tl.max(tl.reshape(keys, [keys.numel // (2 * K), 2, K]), 1)
            winners = tl.reshape(winners, [keys.shape[0], keys.shape[1] // 2])
            keys = _sort_bitonic_runs(winners, K, DESCENDING)
    return keys


@triton.jit
def best_keys(
    keys: tl.tensor, k: tl.tensor, K: tl.constexpr, DESCENDING: tl.constexpr
) -> tl.tensor:
    """[R, K] in order, holding at least the k largest of each row of distinct keys [R, N]."""
    if K <= FEW:
        place = tl.arange(0, K)[None, :]
        if not DESCENDING:
            place = K - 1 - place
        best = tl.full([keys.shape[0], K], NO_KEY, tl.int64)
        rank = 0
        while rank < k:
            top = tl.max(keys, 1, keep_dims=True)
            best = tl.where(place == rank, top, best)
            keys = tl.where(keys == top, NO_KEY, keys)
            rank += 1
    else:
        best = sorted_best(keys, K, DESCENDING)
    return best


@triton.jit
def absorb(best: tl.tensor, keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Update the descending `best` [R, K] with more `keys` [R, N]."""
    rivals = best_keys(keys, k, best.shape[1], False)
    return _sort_bitonic_runs(tl.maximum(best, rivals), best.shape[1], True)
