"""Heads that answer with a taxonomy's nodes: those of one level, or the deepest sure one."""

import torch
from torch import Tensor, nn

from prefer_fast.classifier.head import Head
from prefer_fast.labels.taxonomy import Taxonomy
from prefer_fast.ops.group_scoring import GroupTopK, in_runs, rank_groups
from prefer_fast.ops.grouping import Groups, group_classes
from prefer_fast.runtime.distributed import World

_CLASS_CANDIDATES = 16
_WHOLE = 1 << 52  # a probability of one in fixed point, whose running sums are exact


class LevelHead(nn.Module):
    """Sums a head's classes by group. Of several ranks, rank 0 gets the answer."""

    def __init__(self, head: Head, group_of_class: Tensor, count: int, world: World) -> None:
        super().__init__()
        groups = group_classes(group_of_class, count)
        self.head, self.world, self.count, self.passes = head, world, count, len(groups.bounds)
        self.register_buffer("slots", groups.slots)
        for number, bounds in enumerate(groups.bounds):
            self.register_buffer(f"bounds_{number}", bounds)

    def group_logits(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """As `Head.group_logits`, over all ranks' classes."""
        bounds = [getattr(self, f"bounds_{number}") for number in range(self.passes)]
        groups = Groups(self.get_buffer("slots"), bounds, self.head.shape[0])
        own = self.head.group_logits(embeddings, groups)
        if self.world.size == 1:
            return own
        sums, peaks = torch.stack(self.world.collect(torch.stack(own).cpu()), 1).to(own[0].device)
        return sums.logsumexp(0), peaks.amax(0)

    def forward(self, embeddings: Tensor, k: int = 5) -> GroupTopK:
        """Embeddings [B, F] of any length -> the k most probable groups of each."""

        def best(some: Tensor) -> GroupTopK:
            is_sigmoid = self.head.bias is not None
            return rank_groups(*self.group_logits(some), k, is_sigmoid, self.head.backend)

        return GroupTopK(*in_runs(best, embeddings, self.count))


class ConfidentHead(nn.Module):
    """Gives the deepest node whose probability reaches `confidence`, and of those the likeliest."""

    depth: Tensor
    ancestors: Tensor
    runs: Tensor

    def __init__(
        self,
        classes: nn.Module,
        families: LevelHead,
        taxonomy: Taxonomy,
        confidence: float,
    ) -> None:
        """`classes` gives the top classes, and `families` sums `taxonomy.families`."""
        super().__init__()
        self.classes, self.families, self.confidence = classes, families, confidence
        _, ancestors, runs = taxonomy.families
        self.register_buffer("depth", torch.from_numpy(taxonomy.depth))
        self.register_buffer("ancestors", torch.from_numpy(ancestors))
        self.register_buffer("runs", torch.from_numpy(runs))

    def forward(self, embeddings: Tensor, k: int = 1) -> GroupTopK:
        """Embeddings [B, F] -> one node for each, whatever `k` is. Where none passes it is -1."""
        return GroupTopK(*in_runs(self._choose, embeddings, 8 * len(self.ancestors)))

    def _choose(self, embeddings: Tensor) -> GroupTopK:
        sums, peaks = self.families.group_logits(embeddings)
        top = [part.to(sums.device) for part in self.classes(embeddings, _CLASS_CANDIDATES)]
        normaliser = sums.logsumexp(1, keepdim=True)
        shares = ((sums - normaliser).double().exp().nan_to_num() * _WHOLE).long()
        running = nn.functional.pad(shares.cumsum(1), (1, 0))
        below = running[:, self.runs[:, 1]] - running[:, self.runs[:, 0]]

        nodes = torch.cat([self.ancestors.expand(len(sums), -1), top[0]], 1)
        logits = torch.cat([(below.double() / _WHOLE).log().float() + normaliser, top[1]], 1)
        is_sigmoid = self.families.head.bias is not None
        probabilities = logits.sigmoid() if is_sigmoid else (logits - normaliser).exp().clamp(max=1)
        passes = probabilities >= self.confidence
        best = (self.depth[nodes] * passes + probabilities.double() / 2).argmax(1, keepdim=True)

        logit, run = logits.gather(1, best), self.runs[best[:, 0].clamp(max=len(self.runs) - 1)]
        group = torch.arange(sums.shape[1], device=sums.device)
        peak = peaks.where((run[:, :1] <= group) & (group < run[:, 1:]), -torch.inf)
        return GroupTopK(
            indices=nodes.gather(1, best).where(passes.gather(1, best), -1),
            logits=logit,
            probabilities=probabilities.gather(1, best),
            log_normaliser=normaliser[:, 0],
            peaks=peak.amax(1, keepdim=True).where(best < len(self.runs), logit),
        )
