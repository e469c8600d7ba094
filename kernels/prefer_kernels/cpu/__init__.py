"""Numba kernels for x86 processors with AVX2 or AVX-512, and their launchers.

The launchers trust their arguments: `prefer_fast.ops` checks them.
"""

from prefer_kernels.cpu.compiling import compile_all, obstacle
from prefer_kernels.cpu.groups import group_logits, rank_groups
from prefer_kernels.cpu.logits import masked_logits
from prefer_kernels.cpu.selection import (
    ensemble,
    scores,
    select,
    select_by_errors,
    select_by_scores,
)
from prefer_kernels.cpu.topk import masked_topk

MAX_K = 2**31 - 1

__all__ = [
    "MAX_K",
    "compile_all",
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
