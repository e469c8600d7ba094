"""A classifier as a torch module: image embeddings in, the best classes out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prefer_fast import ops
from prefer_fast.choices import Backend
from prefer_fast.classifier.state import Contents
from prefer_fast.errors import PreferError
from prefer_fast.runtime.distributed import Team


class Head(nn.Module):
    """Holds the weights as buffers. A call changes nothing, so threads can share one."""

    centre: Tensor

    def __init__(self, contents: Contents, backend: Backend, classes: slice = slice(None)) -> None:
        super().__init__()
        self.backend = backend
        self.scale, self.bias = contents.model.scale, contents.model.bias
        weights = contents.weights.rows(classes)
        self.shape = weights.shape
        for name in ("values", "indices", "scales"):
            self.register_buffer(name, getattr(weights, name))
        self.register_buffer("centre", contents.centre)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow a parent module's device, but not its `.half()`: the stored types are exact."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(move, recurse)

    def forward(self, embeddings: Tensor, k: int = 5) -> ops.TopK:
        """Embeddings [B, F] of any length -> the k best classes of each. Zero rows give NaN."""
        if embeddings.ndim != 2 or embeddings.shape[1] != self.shape[1]:
            raise PreferError(
                f"the embeddings have shape {list(embeddings.shape)}, but this classifier takes "
                f"[B, {self.shape[1]}]; were they made by another model?"
            )
        embeddings = embeddings.float()
        images = embeddings / torch.linalg.vector_norm(embeddings, dim=1, keepdim=True)
        top = self._top(images, k)
        offset = (images * self.centre).sum(1) * self.scale + (self.bias or 0.0)
        logits = top.logits + offset[:, None]
        probabilities = top.probabilities if self.bias is None else logits.sigmoid()
        return top._replace(
            logits=logits, probabilities=probabilities, log_normaliser=top.log_normaliser + offset
        )

    def _top(self, images: Tensor, k: int) -> ops.TopK:
        buffers: Any = self._buffers
        weights = ops.PackedWeights(
            buffers["values"], buffers["indices"], buffers["scales"], self.shape
        )
        return ops.masked_topk(images, weights, k=k, scale=self.scale, backend=self.backend)


class SplitHead(Head):
    """One rank's run of the classes. Every rank must call it with the same embeddings."""

    def __init__(self, contents: Contents, backend: Backend, team: Team) -> None:
        classes = len(contents.vocabulary)
        if classes < team.size:
            raise PreferError(f"{classes} classes cannot be split across {team.size} ranks")
        self.first, end = (classes * rank // team.size for rank in (team.rank, team.rank + 1))
        super().__init__(contents, backend, slice(self.first, end))
        self.team = team

    def _top(self, images: Tensor, k: int) -> ops.TopK:
        own = super()._top(images, k)
        own = own._replace(indices=own.indices + self.first)
        merged = ops.merge_topk(self.team.gather(ops.TopK(*(part.cpu() for part in own))), k)
        return ops.TopK(*(part.to(images.device) for part in merged))
