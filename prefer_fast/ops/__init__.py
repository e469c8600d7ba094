"""The tensor API: it checks arguments once and chooses between the kernels and PyTorch."""

from prefer_fast.ops.backends import resolve_backend
from prefer_fast.ops.group_scoring import GroupTopK, grouped_topk
from prefer_fast.ops.grouping import Groups, group_classes
from prefer_fast.ops.packing import PackedWeights, pack_weights
from prefer_fast.ops.ranking import TopK, merge_topk
from prefer_fast.ops.refitting import Refit, class_covariance, image_spread
from prefer_fast.ops.rule import Rule, Selection, Summary
from prefer_fast.ops.scoring import masked_logits, masked_topk
from prefer_fast.ops.selection import channel_scores, select, select_channels, summarise

__all__ = [
    "GroupTopK",
    "Groups",
    "PackedWeights",
    "Refit",
    "Rule",
    "Selection",
    "Summary",
    "TopK",
    "channel_scores",
    "class_covariance",
    "group_classes",
    "grouped_topk",
    "image_spread",
    "masked_logits",
    "masked_topk",
    "merge_topk",
    "pack_weights",
    "resolve_backend",
    "select",
    "select_channels",
    "summarise",
]
