"""What a classifier remembers of its model, so that it is never run with another one."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prefer_fast.runtime.tensor_file import checksum, content_hash

_HALVES = (torch.float16, torch.bfloat16)
_PROBE_TOLERANCE = 0.045  # between unit vectors: a cosine of 0.999
_ACTIVATION = re.compile("GELU|ReLU|SiLU|Swish", re.IGNORECASE)
_TOKENIZER_PROBE = "A Photo of 12 jack-o'-lanterns, R&B cafés (in 東京) and a quokka's zither!"


@dataclass(frozen=True)
class TowerIdentity:
    """`weights` has a hash of every tensor rounded to float16, and one for bfloat16.

    A copy in either type therefore shares a hash with its original. `inputs` is a hash of the
    preprocessing, or of the tokenizer's output.
    """

    weights: list[str]
    activations: list[float]
    inputs: str

    @classmethod
    def of_images(cls, model: Any, preprocessing: object) -> "TowerIdentity":
        tensors = model.visual.state_dict()
        return cls(_hashes(tensors), _activations(model.visual), content_hash(preprocessing))

    @classmethod
    def of_text(cls, model: Any, tokenizer: Any) -> "TowerIdentity":
        tensors = {
            name.removeprefix("text."): tensor
            for name, tensor in model.state_dict().items()
            if not name.startswith(("visual.", "logit_"))
        }
        tower = model.text if hasattr(model, "text") else model.transformer
        tokens = tokenizer([_TOKENIZER_PROBE]).tolist()
        return cls(_hashes(tensors), _activations(tower), content_hash(tokens))

    def has_weights(self, tensors: dict[str, Tensor]) -> bool:
        return _hash(tensors, _HALVES[0]) == self.weights[0]

    def difference(self, other: "TowerIdentity", inputs: str) -> str | None:
        if not any(map(str.__eq__, self.weights, other.weights)):
            return "weights"
        if self.activations != other.activations:
            return "activation"
        return inputs if self.inputs != other.inputs else None


@dataclass(frozen=True)
class Recipe:
    """What a plain ViT or a ResNet needs beside its published checkpoint."""

    repository: str
    heads: int
    eps: float
    quick_gelu: bool
    preprocessing: dict[str, Any]


@dataclass(frozen=True)
class ModelIdentity:
    """`name` loads the model again; it is None for one that the caller loaded.

    `bias` is set for sigmoid models such as SigLIP. `fingerprint` is a sample of the weights, and
    all that the oldest files hold. A tower is None where it is not known, or not in use.
    """

    name: str | None
    channels: int
    scale: float
    bias: float | None
    fingerprint: list[float]
    image: TowerIdentity | None = None
    text: TowerIdentity | None = None
    probes: list[list[float]] | None = None  # a caller's own encoder on a picture, then on a text
    recipe: Recipe | None = field(default=None, compare=False, repr=False)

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

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelIdentity":
        parts: dict[str, Any] = {
            n: TowerIdentity(**fields[n]) for n in ("image", "text") if fields.get(n)
        }
        if fields.get("recipe"):
            parts["recipe"] = Recipe(**fields["recipe"])
        return cls(**fields | parts)

    @property
    def is_known(self) -> bool:
        """False where a classifier was made from embeddings alone."""
        return bool(self.fingerprint or self.probes)

    def difference(self, other: "ModelIdentity") -> str | None:
        """What tells the two models apart, as far as both are known."""
        if self.channels != other.channels:
            return "weights"
        if not (self.is_known and other.is_known):
            return None
        pairs = zip(self.probes or (), other.probes or (), strict=False)
        if not all(math.dist(ours, theirs) < _PROBE_TOLERANCE for ours, theirs in pairs):
            return "outputs"
        # Loose enough to recognise a copy in half precision.
        if len(self.fingerprint) != len(other.fingerprint) or not all(
            math.isclose(ours, theirs, rel_tol=1e-2, abs_tol=1e-6)
            for ours, theirs in zip(self.fingerprint, other.fingerprint, strict=True)
        ):
            return "weights"
        for tower, inputs in (("image", "preprocessing"), ("text", "tokenizer")):
            ours, theirs = getattr(self, tower), getattr(other, tower)
            if ours and theirs and (part := ours.difference(theirs, inputs)):
                return f"{tower} tower's {part}"
        return None

    def __str__(self) -> str:
        return self.name or (
            "a model loaded by the caller" if self.is_known else "an unknown model"
        )


def _hashes(tensors: dict[str, Tensor]) -> list[str]:
    return [_hash(tensors, dtype) for dtype in _HALVES]


def _hash(tensors: dict[str, Tensor], dtype: torch.dtype) -> str:
    """One tensor at a time, so that no second copy of the tower is held."""
    floats = sorted(name for name, tensor in tensors.items() if tensor.is_floating_point())
    return content_hash([checksum({name: tensors[name].to("cpu", dtype)}, "") for name in floats])


def _activations(tower: nn.Module) -> list[float]:
    """Each kind's value at one point, which outlasts the names that libraries give them."""
    kinds = {repr(m): m for m in tower.modules() if _ACTIVATION.search(type(m).__name__)}
    plain = [module for module in kinds.values() if not list(module.parameters())]
    return sorted({round(float(m(torch.tensor([-1.5], device="cpu").double())), 5) for m in plain})
