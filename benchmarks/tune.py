"""Measure the two choices that depend on the GPU: tile sizes, and where sparse beats dense."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.contenders import Contender
from benchmarks.inputs import keep_largest, unit_rows
from prefer_fast.ops import masked_topk, pack_weights
from prefer_kernels.weights import Weights

# block_m, block_n, block_k, num_warps, num_stages and per_sm, to try for each batch size.
RIVAL_TILES = {
    16: [
        (16, 128, 64, 4, 4, 4),
        (16, 128, 64, 4, 6, 2),
        (16, 128, 256, 8, 3, 1),
        (16, 256, 64, 8, 3, 2),
    ],
    64: [(64, 128, 64, 4, 3, 3), (64, 128, 128, 4, 3, 2), (64, 256, 64, 4, 3, 1)],
    2048: [
        (128, 128, 32, 4, 5, 2),
        (128, 128, 64, 8, 3, 2),
        (128, 128, 64, 8, 4, 1),
        (128, 256, 64, 8, 3, 1),
        (256, 128, 64, 8, 3, 1),
        (256, 128, 32, 8, 4, 1),
    ],
}
CROSSOVER_BATCHES = {"cpu": (1, 16, 256), "cuda": (1, 16, 256, 4096)}


def tile_timings(device: torch.device, classes: int, rounds: int) -> Iterator[str]:
    from triton.runtime.errors import OutOfResources

    from prefer_kernels.gpu import tiles, topk

    weights = unit_rows(classes, 512, torch.float16, device)
    yield f"Top-5 of {classes:,} classes; the first tile for each batch is the one in use."
    for batch, rivals in RIVAL_TILES.items():
        images = unit_rows(batch, 512, torch.float16, device)
        problem = tiles.Problem._make(tiles.describe(images, Weights(weights)))
        contender = {"": Contender(masked_topk, (images, weights))}
        for tile in [tiles.streaming_tile(problem, False), *map(tiles.Tile._make, rivals)]:
            with mock.patch.object(tiles, "streaming_tile", return_value=tile):
                topk.plan_topk.cache_clear()
                try:
                    outcome = f"{timing.race(contender, device, rounds)[''].median * 1e6:,.1f} µs"
                except OutOfResources:
                    outcome = "does not fit"
                finally:
                    topk.plan_topk.cache_clear()
            yield f"B={batch:<5} {tile}  {outcome}"


def crossover(device: torch.device, classes: int, rounds: int) -> Iterator[str]:
    batches = CROSSOVER_BATCHES[device.type]
    yield f"Dense time over sparse time for the top-5 of {classes:,} classes; above 1 sparse wins."
    yield "kept  " + "".join(f"{f'B={batch}':>9}" for batch in batches)
    matrix = unit_rows(classes, 512, torch.float16, device)
    for share in (0.4, 0.25, 0.125, 0.1, 0.05, 0.02):
        keep_largest(matrix, share)
        dense, sparse = pack_weights(matrix, layout="dense"), pack_weights(matrix, layout="sparse")
        ratios = []
        for batch in batches:
            call = partial(masked_topk, unit_rows(batch, 512, torch.float32, device))
            pair = {"dense": Contender(call, (dense,)), "sparse": Contender(call, (sparse,))}
            timings = timing.race(pair, device, rounds)
            ratios.append(timings["dense"].median / timings["sparse"].median)
        yield f"{share:<6.1%}" + "".join(f"{ratio:>9.2f}" for ratio in ratios)
