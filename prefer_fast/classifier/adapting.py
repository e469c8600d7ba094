"""A classifier that has learned from its user's pictures, with or without their labels."""

import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from prefer_fast import ops
from prefer_fast.choices import Backend
from prefer_fast.classifier import few_shot, self_training
from prefer_fast.classifier.choosing import find_classes
from prefer_fast.classifier.discriminants import Sample
from prefer_fast.classifier.examples import FEWEST_PICTURES, Examples, Pictures
from prefer_fast.classifier.state import Contents
from prefer_fast.encoders.precision import own_precision
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary, quote_some
from prefer_fast.labels.lookup import ClassLookup
from prefer_fast.labels.vocabulary import quote
from prefer_fast.ops.selection import prune

if TYPE_CHECKING:
    from prefer_fast.classifier.api import Classifier

__all__ = ["Adapter", "ExampleLabels", "Examples", "adapt", "adapt_to"]

# Each picture's class by name, id or position, or None where it is not known.
ExampleLabels: TypeAlias = Iterable[str | int | None] | np.ndarray | Tensor

UNKNOWN = -1
_SAMPLED_IMAGES = 1024
# A trained CLIP has a scale near 100, and gives a picture's best label a cosine of 0.15 or more.
_TRAINED_SCALE, _FOREIGN_COSINE = 50, 0.08

log = logging.getLogger("prefer_fast")


def adapt(
    classifier: "Classifier", images: Examples, labels: ExampleLabels | None, progress: bool
) -> Contents:
    return adapt_to(classifier, [Pictures(images, classifier.model)], labels, progress)[0]


def adapt_to(
    classifier: "Classifier",
    parts: Sequence[Pictures],
    labels: ExampleLabels | None,
    progress: bool,
) -> tuple[Contents, int]:
    """As `adapt`, for several sets of pictures end to end. Also says how many of them failed."""
    if len(classifier) < 2:
        raise PreferError("a classifier with one label has nothing to learn")
    positions = _positions(classifier.contents.vocabulary, labels, sum(map(len, parts)))
    _check_enough(positions)
    embedded = [part.embed(lambda: classifier.encoder, progress) for part in parts if len(part)]
    images, usable = map(torch.cat, zip(*embedded, strict=True))
    del embedded
    images, positions = images.to(classifier.device), positions[usable].to(classifier.device)
    _check_enough(positions)
    adapter = Adapter(classifier.contents, classifier.backend).tuned(images, positions)
    adapter.check_not_foreign(images)
    adapted = adapter.fit(images, positions)
    if (positions != UNKNOWN).any():
        validation = adapter.cross_validate(images, positions)
        _report(validation)
        # The examples score higher than other pictures will, and so were levelled too far.
        adapted = _raised(adapted, validation.logit_loss, images)
    return adapted, len(usable) - len(images)


class Validation(NamedTuple):
    """How examples fared when they were held out."""

    examples: int = 0
    right_before: int = 0
    right_after: int = 0
    logit_loss: float = 0.0  # of their best classes, on average


@dataclass(frozen=True)
class Adapter:
    """Its methods take unit `images` [N, F] and the classes' positions [N], on one device."""

    contents: Contents
    backend: Backend
    strength: float = few_shot.STRENGTHS[0]

    def tuned(self, images: Tensor, labels: Tensor) -> "Adapter":
        """With the strength that suits these examples."""
        if not _has_examples(labels):
            return self
        classes, own = labels[labels != UNKNOWN].unique(return_inverse=True)
        weights = self.contents.weights.rows(classes.cpu()).to(images.device).dense()
        with own_precision(images.device):
            examples = weights - weights.mean(0), images[labels != UNKNOWN], own
            return replace(self, strength=few_shot.choose_strength(*examples, self.backend))

    def fit(self, images: Tensor, labels: Tensor) -> Contents:
        """The same classes, with as many channels each and the same type of weights."""
        with own_precision(images.device):
            adapted = self._stored(self._learn(images, labels), images)
        # The best logit keeps its mean, so that sigmoids and thresholds keep their meaning.
        before, after = (self._best(c, _sampled(images)).logits for c in (self.contents, adapted))
        return _raised(adapted, float((before - after).mean()), images)

    def cross_validate(self, images: Tensor, labels: Tensor) -> Validation:
        known, trials = (labels != UNKNOWN).nonzero().squeeze(1), []
        for fold in few_shot.folds(labels[known]):
            held = known[fold]
            rest = torch.ones_like(labels, dtype=torch.bool).index_fill_(0, held, False)
            adapted = self.fit(images[rest], labels[rest])
            before, after = (self._best(c, images[held]) for c in (self.contents, adapted))
            hits = (top.indices[:, 0] == labels[held] for top in (before, after))
            trials.append((*hits, (before.logits - after.logits)[:, 0]))
        if not trials:
            return Validation()
        old, new, losses = map(torch.cat, zip(*trials, strict=True))
        return Validation(len(old), int(old.sum()), int(new.sum()), float(losses.mean()))

    def check_not_foreign(self, images: Tensor) -> None:
        """A bare array does not name its model, so only its cosines can tell."""
        model, is_centred = self.contents.model, self.contents.rule.method != "paper"
        if model.bias is not None or model.scale <= _TRAINED_SCALE or not is_centred:
            return
        cosine = float(self._best(self.contents, _sampled(images)).logits.mean()) / model.scale
        if cosine < _FOREIGN_COSINE:
            doubt = f"the embeddings are unlike every label (mean cosine {cosine:.2f})"
            if model.fingerprint:
                raise PreferError(f"{doubt}, so they are not from {model}")
            log.warning("%s; are they from the same model?", doubt)  # which may not be a CLIP

    def _learn(self, images: Tensor, labels: Tensor) -> Tensor:
        """Dense weights [C, F]."""
        weights = self.contents.weights.to(images.device).dense()
        common = weights.mean(0)  # not zero once the labels have been edited
        weights -= common
        if _has_examples(labels):
            known = labels != UNKNOWN
            weights = few_shot.learn(weights, images[known], labels[known], self.strength)
        if _has_unlabelled(labels):
            weights = self_training.learn(weights, images, labels, self.backend)
        return weights.add_(common)

    def _stored(self, weights: Tensor, images: Tensor) -> Contents:
        old, channels = self.contents, weights.shape[1]
        counts = old.counts.where(old.counts > 0, channels)  # a lone class began with none
        if (counts < channels).any():
            classes = ops.class_covariance(weights, weights.mean(0))
            refit = ops.Refit(ops.image_spread(images, classes), weights.device)
            budgets = counts.to(weights.device, torch.int64)
            weights = prune(weights, budgets, refit, old.rule.keep is not None, self.backend)
        packed = ops.pack_weights(weights, dtype=old.weights.dtype).to("cpu")
        return replace(old, weights=packed, counts=counts)

    def _best(self, contents: Contents, images: Tensor) -> ops.TopK:
        return contents.head(self.backend).to(images.device)(images, 1)


def _raised(contents: Contents, logits: float, images: Tensor) -> Contents:
    """With that much added to every class's logit, for pictures like these."""
    with own_precision(images.device):
        constant = Sample(_sampled(images), ridge=1).constant().cpu()
    offset = logits / contents.model.scale * constant
    return replace(contents, offset=offset if contents.offset is None else contents.offset + offset)


def _sampled(images: Tensor) -> Tensor:
    return images[:: max(1, len(images) // _SAMPLED_IMAGES)]


def _has_examples(labels: Tensor) -> bool:
    return len(labels[labels != UNKNOWN].unique()) >= 2


def _has_unlabelled(labels: Tensor) -> bool:
    return int((labels == UNKNOWN).sum()) >= FEWEST_PICTURES


def _check_enough(labels: Tensor) -> None:
    if not (_has_examples(labels) or _has_unlabelled(labels)):
        unlabelled = int((labels == UNKNOWN).sum())
        raise PreferError(
            f"adapting needs at least {FEWEST_PICTURES} unlabelled pictures, or examples of two "
            f"classes; got {unlabelled} unlabelled and {len(labels) - unlabelled:,} labelled"
        )


def _report(validation: Validation) -> None:
    examples, before, after, _ = validation
    if not examples:
        log.info("no cross-validated accuracy: that needs two labelled examples of a class")
        return
    log.log(
        logging.INFO if after >= before else logging.WARNING,
        "cross-validated accuracy on %s examples: %.1f%% before, %.1f%% after",
        *(f"{examples:,}", 100 * before / examples, 100 * after / examples),
    )


def _plain(value: Any) -> Any:
    """An array or a tensor as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _positions(vocabulary: Vocabulary, labels: ExampleLabels | None, count: int) -> Tensor:
    """Each picture's class, int64 [N]. Of a repeated name it is the first, which wins their tie."""
    if labels is None:
        return torch.full((count,), UNKNOWN, device="cpu")
    if isinstance(labels, str | bytes | Mapping | Set) or not np.iterable(labels):
        raise PreferError(f"labels must be a list with one for each picture; got {quote(labels)}")
    keys = [_plain(key) for key in _plain(labels)]
    if len(keys) != count:
        raise PreferError(f"there are {len(keys):,} labels for {count:,} pictures")
    for key in keys:
        if isinstance(key, bool) or not isinstance(key, str | int | None):
            raise PreferError(f"a label is a name, an id, a position or None; got {quote(key)}")
    distinct = dict.fromkeys(keys)
    names = [key for key in distinct if isinstance(key, str)]
    numbers = [key for key in distinct if isinstance(key, int)]
    lookup = ClassLookup(vocabulary, names)
    if unknown := [name for name in names if not lookup.find(name, by_synonym=True)]:
        raise PreferError(f"the classifier has no class {quote_some(unknown)}")
    found: dict[object, int] = {name: min(lookup.find(name, by_synonym=True)) for name in names}
    if len(numbered := find_classes(vocabulary, numbers)) != len(numbers):
        raise PreferError("the labels mix positions and ids; give an id as text")
    found |= zip(numbers, numbered, strict=True)
    return torch.tensor([found.get(key, UNKNOWN) for key in keys], dtype=torch.int64, device="cpu")
