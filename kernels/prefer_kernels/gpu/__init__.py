"""Triton kernels for Prefer and their launchers. Needs only torch and triton.

The launchers trust their arguments: `prefer_fast.ops` checks them.
"""

from prefer_kernels.gpu.channels import select
from prefer_kernels.gpu.groups import group_logits, rank_groups
from prefer_kernels.gpu.logits import masked_logits
from prefer_kernels.gpu.moments import ensemble, scores, select_by_errors, select_by_scores
from prefer_kernels.gpu.toolchain import obstacle
from prefer_kernels.gpu.topk import MAX_K, masked_topk

__all__ = [
    "MAX_K",
    "ensemble",
    "group_logits",
    "masked_logits",
    "masked_topk",
    "obstacle",
    "rank_groups",
    "scores",
    "select",
    "select_by_errors",
    "select_by_scores",
]
