"""What a classifier remembers of its model, so that it is never run with another one."""

import math
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class ModelIdentity:
    """`name` loads the model again; it is None for one that the caller loaded.

    `bias` is set for sigmoid models such as SigLIP. `fingerprint` is a sample of the weights.
    """

    name: str | None
    channels: int
    scale: float
    bias: float | None
    fingerprint: list[float]

    @classmethod
    def of(cls, model: Any, name: str | None, channels: int) -> "ModelIdentity":
        bias = getattr(model, "logit_bias", None)
        matrices = [weight for weight in model.visual.parameters() if weight.ndim == 2]
        sample = torch.cat([matrices[0][0, :16], matrices[-1][0, :16]])
        return cls(
            name=name,
            channels=channels,
            scale=model.logit_scale.float().exp().item(),
            bias=None if bias is None else bias.item(),
            fingerprint=sample.float().tolist(),
        )

    def has_weights_of(self, other: "ModelIdentity") -> bool:
        # Loose enough to recognise a copy in half precision.
        return len(self.fingerprint) == len(other.fingerprint) and all(
            math.isclose(ours, theirs, rel_tol=1e-2, abs_tol=1e-6)
            for ours, theirs in zip(self.fingerprint, other.fingerprint, strict=True)
        )

    def __str__(self) -> str:
        return self.name or "a model loaded by the caller"
