"""Time sums by group beside plain top-k, and beside a softmax with `index_add`."""

import argparse
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.contenders import Contender
from benchmarks.timing import race
from prefer_fast.ops import masked_topk, pack_weights
from prefer_fast.ops.group_scoring import grouped_topk
from prefer_fast.ops.grouping import group_classes

K = 5
MOST_OVER_TOPK, LEAST_OVER_INDEX_ADD = 1.5, 2.0


def by_index_add(images: Tensor, weights: Tensor, group_of: Tensor, groups: int) -> Tensor:
    probabilities = (100 * images.to(weights.dtype) @ weights.T).softmax(1, dtype=torch.float32)
    sums = probabilities.new_zeros(len(images), groups).index_add_(1, group_of, probabilities)
    return sums.topk(K).values


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.levels", description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--groups", type=int, default=10_000)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    weights = normalize(torch.randn(options.classes, 512, device=device)).half()
    group_of = torch.randint(options.groups, (options.classes,), device=device)
    packed, groups = pack_weights(weights), group_classes(group_of, options.groups)
    # The rival gets its device's fastest exact type.
    theirs = weights if device.type == "cuda" else weights.float()
    ours = partial(grouped_topk, groups=groups, k=K)
    rival = partial(by_index_add, group_of=group_of, groups=options.groups)
    print(f"{options.classes:,} classes in {options.groups:,} groups, shuffled, on {device}")
    for batch in options.batches:
        images = normalize(torch.randn(batch, 512, device=device))
        found = ours(images, packed).probabilities
        torch.testing.assert_close(found, rival(images, theirs), rtol=0.02, atol=0)
        contenders = {
            "groups": Contender(ours, (images, packed)),
            "top-k": Contender(masked_topk, (images, packed)),
            "unscreened": Contender(masked_topk, (images, weights)),
            "index_add": Contender(rival, (images, theirs)),
        }
        seconds = {n: t.median for n, t in race(contenders, device, options.rounds).items()}
        own = seconds["groups"]
        print(
            f"B={batch}: {1e3 * own:.3g} ms; {own / seconds['top-k']:.2f}× the time of top-k, or "
            f"{own / seconds['unscreened']:.2f}× unscreened (target {MOST_OVER_TOPK}); "
            f"{seconds['index_add'] / own:.2f}× as fast as index_add "
            f"(target {LEAST_OVER_INDEX_ADD})",
            flush=True,
        )


if __name__ == "__main__":
    main()
