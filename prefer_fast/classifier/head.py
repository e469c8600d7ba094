"""A classifier as a torch module: image embeddings in, the best classes out."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from prefer_fast import ops
from prefer_fast.choices import Backend
from prefer_fast.errors import PreferError
from prefer_fast.ops.group_scoring import group_logits
from prefer_fast.ops.grouping import Groups
from prefer_fast.ops.layouts import dense_copy, prefers_dense
from prefer_fast.ops.scoring import centred_topk
from prefer_kernels.weights import Weights


class Head(nn.Module):
    """Threads can share one.

    Class c's logit is `scale * unit_embedding @ (weights[c] + centre)`. With a `bias`, that is
    added too, and probabilities are sigmoids. On a GPU, sparse weights get a dense copy for the
    batches that tensor cores win. On a CPU, probabilities among many classes are right to 1%.
    """

    def __init__(
        self,
        weights: ops.PackedWeights,
        centre: Tensor,
        scale: float,
        bias: float | None = None,
        backend: Backend = "auto",
        as_buffers: bool = True,
    ) -> None:
        """Anyone can write to a buffer, so a CPU keeps no screen of weights held `as_buffers`."""
        super().__init__()
        self.shape, self.scale, self.bias, self.backend = weights.shape, scale, bias, backend
        self._packed = None if as_buffers else weights
        for name in ("values", "indices", "scales") if as_buffers else ():
            self.register_buffer(name, getattr(weights, name))
        self.register_buffer("centre", centre)
        self.register_buffer("dense_values", dense_copy(weights), persistent=False)
        self.register_load_state_dict_post_hook(Head._renew_dense_copy)

    @property
    def weights(self) -> ops.PackedWeights:
        if self._packed is not None:
            return self._packed
        buffers: Any = self._buffers
        parts = Weights(buffers["values"], buffers["indices"], buffers["scales"])
        return ops.PackedWeights(parts, self.shape[1], owned=False)

    def _renew_dense_copy(self, *_: object) -> None:
        old, new = self._buffers["dense_values"], dense_copy(self.weights)
        # In place where it can be, since a captured CUDA graph holds the address.
        if old is not None and new is not None and old.device == new.device:
            new = old.copy_(new)
        self._buffers["dense_values"] = new

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow a parent module's device, but not its `.half()`: the stored types are exact."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        before = self.weights.device
        super()._apply(move, recurse)
        if self._packed is not None:
            self._packed = self._packed.to(self.get_buffer("centre").device)
        if self.weights.device != before:
            self._renew_dense_copy()
        return self

    def _weights_for(self, embeddings: Tensor) -> ops.PackedWeights:
        if embeddings.ndim != 2 or embeddings.shape[1] != self.shape[1]:
            raise PreferError(
                f"the embeddings have shape {list(embeddings.shape)}, but this classifier takes "
                f"[B, {self.shape[1]}]; were they made by another model?"
            )
        weights, dense = self.weights, self._buffers["dense_values"]
        if dense is not None and prefers_dense(embeddings.shape[0]):
            return ops.PackedWeights(
                Weights(dense, None, weights.stored.scales), self.shape[1], False
            )
        return weights

    def forward(self, embeddings: Tensor, k: int = 5) -> ops.TopK:
        """Embeddings [B, F] of any length -> the k best classes of each. Zero rows give NaN."""
        buffers: Any = self._buffers
        weights, centre = self._weights_for(embeddings), buffers["centre"]
        return centred_topk(
            embeddings, weights, None, k, self.scale, centre, self.bias, self.backend
        )

    def group_logits(self, embeddings: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
        """Every group's log-sum-exp, and its best class's logit: two [B, G]."""
        weights, centre = self._weights_for(embeddings), self._buffers["centre"]
        return group_logits(
            embeddings, weights, groups, self.scale, centre, self.bias, self.backend
        )
