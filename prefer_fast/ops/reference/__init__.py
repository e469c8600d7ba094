"""The `torch` back end: each kernel in plain PyTorch, for any device. The others must agree."""

from prefer_fast.ops.reference.groups import group_logits, rank_groups
from prefer_fast.ops.reference.scoring import masked_logits, masked_topk
from prefer_fast.ops.reference.selection import (
    ensemble,
    scores,
    select,
    select_by_errors,
    select_by_scores,
)

MAX_K = 2**31 - 1

__all__ = [
    "MAX_K",
    "ensemble",
    "group_logits",
    "masked_logits",
    "masked_topk",
    "rank_groups",
    "scores",
    "select",
    "select_by_errors",
    "select_by_scores",
]
