"""Triton kernels for Prefer and their launchers. Needs only torch and triton.

The launchers trust their arguments: `prefer_fast.ops` checks them.
"""

from prefer_kernels.channels import select
from prefer_kernels.groups import cell_logits, join_cells, rank_groups
from prefer_kernels.launch import INTERPRETED
from prefer_kernels.logits import masked_logits
from prefer_kernels.moments import ensemble, scores, select_by_errors, select_by_scores
from prefer_kernels.toolchain import missing_tool
from prefer_kernels.topk import MAX_K, masked_topk

__all__ = [
    "INTERPRETED",
    "MAX_K",
    "cell_logits",
    "ensemble",
    "join_cells",
    "masked_logits",
    "masked_topk",
    "missing_tool",
    "rank_groups",
    "scores",
    "select",
    "select_by_errors",
    "select_by_scores",
]
