"""Prompts as a tree with one node for each distinct prefix.

In a causal tower a token's state depends only on the tokens before it, so prompts that begin
alike can share those nodes. Nodes are numbered depth first. Every ancestor of a run of nodes then
lies in the run or above its first node, and one small dense attention serves the whole run.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as nnf
from torch import Tensor

from prefer_fast.encoders.attention import attention, is_by_products

_ID_BITS = 21
_IDS_PER_KEY = 3


class TreeSize(NamedTuple):
    nodes: int  # about this many in a tree
    run: int  # nodes that share one attention
    multiple: int  # a tree is padded to a multiple of this, itself a multiple of `run`


# A CPU is fastest when a tree's activations stay in cache. A GPU wants few launches, and few
# distinct shapes, because cuDNN plans its attention anew for each.
TREE_SIZES = {"cpu": TreeSize(2048, 32, 32), "cuda": TreeSize(1 << 17, 64, 4096)}


def prefix_trees(
    ids: Tensor, lengths: Tensor, size: TreeSize, dtype: torch.dtype
) -> Iterator[tuple[Tensor, "PrefixTree"]]:
    """Cut prompts [N, L] into trees of bounded size. Yields each with its prompts' rows."""
    order = _lexicographic_order(ids)
    ids, lengths = ids[order], lengths[order]
    shared = torch.zeros_like(lengths)
    shared[1:] = (ids[1:] == ids[:-1]).cumprod(1, dtype=torch.int8).sum(1).minimum(lengths[1:])
    total = (lengths - shared).cumsum(0)
    trees = -(-int(total[-1]) // size.nodes)
    sizes = ((total - 1) * trees // total[-1]).unique_consecutive(return_counts=True)[1].tolist()
    for rows, *prompts in zip(
        *(t.split(sizes) for t in (order, ids, lengths, shared)), strict=True
    ):
        yield rows, PrefixTree(*prompts, size=size, dtype=dtype)


def _lexicographic_order(ids: Tensor) -> Tensor:
    columns = (
        nnf.pad(ids, (0, -ids.shape[1] % _IDS_PER_KEY)).long().unflatten(1, (-1, _IDS_PER_KEY))
    )
    keys = columns[..., 0] << 2 * _ID_BITS | columns[..., 1] << _ID_BITS | columns[..., 2]
    order = torch.arange(len(ids), device=ids.device)
    for key in reversed(keys.unbind(1)):
        order = order[key[order].argsort(stable=True)]
    return order


class PrefixTree:
    """Built from sorted prompts [P, L], their lengths [P] and what each shares with the last [P].

    `ids` and `positions` [M] describe the nodes, and `ends` [P] is each prompt's last node.
    """

    def __init__(
        self, ids: Tensor, lengths: Tensor, shared: Tensor, *, size: TreeSize, dtype: torch.dtype
    ) -> None:
        device = ids.device
        depth = int(lengths.max())
        columns = torch.arange(depth, device=device)
        is_new = columns >= shared[:, None]
        is_new[0] = True
        is_new &= columns < lengths[:, None]
        # path[p, l] is the node of prompt p's token l: its own, or that of the prompt above.
        numbers = is_new.flatten().cumsum(0).view_as(is_new) - 1
        path = numbers.where(is_new, 0).T.contiguous().cummax(1).values.T
        prompt, position = is_new.nonzero(as_tuple=True)
        self.ends = path.gather(1, lengths[:, None] - 1).squeeze(1)

        # Copies of the last node are the padding. Nothing attends to them.
        self.run = size.run
        count = len(prompt)
        node = torch.arange(count + -count % size.multiple, device=device)
        prompt, self.positions = (t[node.clamp(max=count - 1)] for t in (prompt, position))
        self.ids = ids[prompt, self.positions]

        # A GPU's attention kernels want a multiple of 16 keys.
        node, prompt = node.view(-1, self.run), prompt.view(-1, self.run)
        above = nnf.pad(path[prompt[:, 0], :-1], (0, 0 if ids.is_cpu else -(depth - 1) % 16))
        first_depth = self.positions.view(-1, self.run)[:, :1]
        is_key = torch.arange(above.shape[1], device=device) < first_depth
        is_key = torch.cat([is_key, torch.ones_like(node, dtype=torch.bool)], 1)
        keys = torch.cat([above, node], 1)
        key_depth = self.positions[keys][:, None]
        is_ancestor = path[prompt[..., None], key_depth] == keys[:, None]
        is_ancestor &= (key_depth <= self.positions.view(-1, self.run, 1)) & is_key[:, None]
        self.keys = keys.flatten()
        self.mask = torch.zeros_like(is_ancestor, dtype=dtype)[:, None]
        self.mask.masked_fill_(~is_ancestor[:, None], -torch.inf)

    def attend(self, qkv: Tensor, pooled: bool = False) -> Tensor:
        """An `Attend`, in which each node sees itself and its ancestors, and `ends` are pooled."""
        runs = len(self.mask)
        queries = qkv[:, 0].unflatten(0, (runs, self.run)).transpose(1, 2)
        if is_by_products(qkv):  # which want each head's keys together
            heads = qkv.shape[2]
            columns = torch.arange(heads, 3 * heads, device="cpu").view(2, 1, heads, 1)
            rows = (self.keys.view(runs, 1, -1) * (3 * heads) + columns).flatten()
            keys, values = (
                qkv.flatten(0, 2).index_select(0, rows).unflatten(0, (2, runs, heads, -1))
            )
        else:
            gathered = qkv.flatten(1)[:, qkv[0, 0].numel() :].index_select(0, self.keys)
            keys, values = gathered.view(runs, -1, 2, *qkv.shape[2:]).permute(2, 0, 3, 1, 4)
        attended = attention(queries, keys, values, self.mask).transpose(1, 2).reshape(len(qkv), -1)
        return attended[self.ends] if pooled else attended
