"""What a classifier holds, and edits to its classes that leave the others bit for bit."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.classifier.head import Head
from prefer_fast.encoders import ModelIdentity
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary
from prefer_fast.ops import PackedWeights, Rule

_NO_SPREAD = 1e-5  # a lone class has none, but for rounding


@dataclass(frozen=True)
class Contents:
    """Everything that a classifier is, on the CPU."""

    vocabulary: Vocabulary
    model: ModelIdentity
    rule: Rule
    templates: list[str] | None  # None where each class had its own sentences
    weights: PackedWeights  # [C, F], the mask folded in and the centre taken out
    counts: Tensor  # int16 [C]: channels kept
    centre: Tensor  # float32 [F]
    plain_centre: Tensor | None = None  # float32 [F]: the plain prompts' mean, for `calibration`
    spread: PackedWeights | None = None  # int8 [R, F]: how the user's pictures vary, for a refit
    offset: Tensor | None = None  # float32 [F]: what adapting added to every class

    def calibration(self) -> tuple[float, Tensor]:
        """A gain and a shift [F]: class c is scored by `gain * weights[c] + shift`.

        A sigmoid is calibrated for single prompts, so ensembles are given the mean and the spread
        of the plain ones. No ranking changes.
        """
        offset = 0 if self.offset is None else self.offset
        if self.plain_centre is None:
            return 1.0, self.centre + offset
        # Unit vectors vary about their mean by one less its squared length.
        plain, ensemble = (1 - float(c.square().sum()) for c in (self.plain_centre, self.centre))
        gain = math.sqrt(max(plain, _NO_SPREAD) / max(ensemble, _NO_SPREAD))
        return gain, self.plain_centre + offset

    def head(self, backend: Backend, as_buffers: bool = False) -> Head:
        """A module on the CPU that scores the classes. Buffers are a copy of the weights."""
        gain, shift = self.calibration()
        # A parent's load_state_dict writes into buffers.
        weights = copy.copy(self.weights) if as_buffers else self.weights
        scale = self.model.scale * gain
        return Head(weights, shift / gain, scale, self.model.bias, backend, as_buffers)


def take(contents: Contents, positions: list[int]) -> Contents:
    if not positions:
        raise PreferError("that would leave no labels")
    vocabulary = contents.vocabulary.take(positions)
    rows = torch.tensor(positions, device="cpu")
    weights, counts = contents.weights.rows(rows), contents.counts[rows]
    return replace(contents, vocabulary=vocabulary, weights=weights, counts=counts)


def join(old: Contents, new: Contents, vocabulary: Vocabulary) -> Contents:
    weights = PackedWeights.cat([old.weights, new.weights])
    counts = torch.cat([old.counts, new.counts])
    return replace(old, vocabulary=vocabulary, weights=weights, counts=counts)
