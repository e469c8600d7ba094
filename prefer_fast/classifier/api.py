"""The classifier: build it from labels, keep it, change its labels and run it."""

import copy
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from prefer_fast import choices, ops
from prefer_fast.choices import Backend, Precision
from prefer_fast.classifier import adapting, file_format, state
from prefer_fast.classifier.build import Builder
from prefer_fast.classifier.choosing import Classes, find_classes
from prefer_fast.classifier.class_sources import EncodedPrompts
from prefer_fast.classifier.head import Head
from prefer_fast.classifier.prediction import Prediction
from prefer_fast.encoders import Encoder, ModelIdentity, ModelSource
from prefer_fast.encoders.class_prompts import ClassPrompts, Prompts, Templates
from prefer_fast.encoders.embedding_files import as_embeddings
from prefer_fast.errors import PreferError
from prefer_fast.images import as_image_list
from prefer_fast.labels import Labels, as_vocabulary, report_repeats
from prefer_fast.ops.inputs import as_count
from prefer_fast.runtime.devices import DeviceLike, resolve_device
from prefer_fast.runtime.distributed import World, join_world
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.progress import progress_bar

log = logging.getLogger("prefer_fast")


class Classifier:
    """Make one with `build` or `load`. It never changes, so threads can share it.

    The model is loaded when images or new labels first need it.
    """

    def __init__(
        self,
        contents: state.Contents,
        model: "ModelSource | None" = None,
        device: DeviceLike = None,
        precision: Precision = "auto",
        backend: Backend = "auto",
    ) -> None:
        self.contents = contents
        self.device = _device_for(model, device)
        choices.check_choice("precision", precision, Precision)
        ops.resolve_backend(backend, self.device)
        self.precision, self.backend = precision, backend
        self._source = contents.model.name if model is None else model

    @classmethod
    def build(
        cls,
        labels: Labels,
        model: ModelSource = choices.DEFAULT_MODEL,
        *,
        method: choices.Method = "stable",
        keep: int | float | None = None,
        elbow: choices.Elbow = "chord",
        score: choices.Score = "combined",
        templates: Templates = None,
        prompts: Prompts = None,
        weights: choices.WeightType = "float16",
        calibration: adapting.Examples | None = None,
        device: DeviceLike = None,
        precision: Precision = "auto",
        backend: Backend = "auto",
        progress: bool = True,
        checkpoints: PathLike | None = None,
        distributed: bool = False,
    ) -> "Classifier":
        """Encode the labels' prompts and select each class's channels.

        Args:
            labels: Names, a mapping of id to name, or the `Path` of a label file.
            model: An open_clip name, `hf-hub:REPO`, a folder, a loaded model or an `Encoder`.
            method: `stable`, the `paper`'s recipe, or `ensemble` or `zero-shot` with no mask.
            keep: Channels for each class, as a count (int) or a share (float). By default the
                method decides.
            elbow: How `paper` finds its cut.
            score: Which terms `paper`'s score has.
            templates: Sentences with `{}` for the label, or a file of them; 30 are built in.
            prompts: Each label's own sentences instead, or a prompt file.
            weights: The type that weights are stored in.
            calibration: Unlabelled pictures or their embeddings, for `stable` to fit its masks to.
            device: By default the model's own, or else CUDA where there is one.
            precision: What the encoders compute in.
            backend: `auto` is Triton on a GPU that it supports, and otherwise PyTorch.
            progress: Whether to show a bar on a terminal.
            checkpoints: A folder for finished steps, from which a killed build resumes.
            distributed: True under torchrun, where every rank makes this call.
        """
        rule, vocabulary = ops.Rule(method, keep, elbow, score), as_vocabulary(labels)
        choices.check_choice("weights", weights, choices.WeightType)
        class_prompts = ClassPrompts(vocabulary, templates, prompts, domains=method != "zero-shot")
        world = join_world(distributed)
        device = _device_for(model, device if isinstance(model, Encoder) else world.device(device))
        ops.resolve_backend(backend, device)
        encoder = _as_encoder(model, device, precision)
        if world.is_main:
            report_repeats(vocabulary)
            class_prompts.report(encoder, is_whole=True)
        source, dtype = EncodedPrompts(class_prompts, encoder), getattr(torch, weights)
        builder = Builder(source, rule, dtype, backend, world, progress, checkpoints, calibration)
        return cls(builder.build(), encoder, device, precision, backend)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        model: "ModelSource | None" = None,
        device: DeviceLike = None,
        precision: Precision = "auto",
        backend: Backend = "auto",
    ) -> "Classifier":
        """`model` says where the file's model is now, if it has moved or has no name.

        `device`, `precision` and `backend` are as for `build`.
        """
        return cls(file_format.load(path), model, device, precision, backend)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file. An existing one is replaced only by a whole new one."""
        file_format.save(path, self.contents)

    @property
    def labels(self) -> list[str]:
        return self.contents.vocabulary.names

    @property
    def ids(self) -> list[str] | None:
        return self.contents.vocabulary.ids

    @property
    def model(self) -> ModelIdentity:
        return self.contents.model

    @property
    def method(self) -> choices.Method:
        return self.contents.rule.method

    @property
    def counts(self) -> Tensor:
        """The channels that each class keeps, int64 [C]."""
        return self.contents.counts.long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and deepcopy, without what is made again on first use."""
        return {
            name: value for name, value in vars(self).items() if name not in ("encoder", "head")
        }

    def __repr__(self) -> str:
        return f"Classifier({len(self):,} labels, {self.model}, {self.method}, {self.device})"

    @cached_property
    def encoder(self) -> Encoder:
        if self._source is None:
            raise PreferError("this classifier's model has no name; give it as model= or --model")
        encoder = _as_encoder(self._source, self.device, self.precision)
        self._check_model(encoder.image_identity)
        return encoder

    def _check_model(self, model: ModelIdentity) -> None:
        if difference := model.difference(self.model):
            raise PreferError(
                f"{model} does not have the {difference} that this classifier was built with, "
                f"which came from {self.model}"
            )

    def as_module(self) -> Head:
        """A new `torch.nn.Module` on this device, from embeddings [B, F] to their top k."""
        # Buffers of its own, or a parent's load_state_dict would write into this classifier.
        return copy.deepcopy(self.contents.head(self.backend)).to(self.device)

    @cached_property
    def head(self) -> Head:
        return self.contents.head(self.backend).to(self.device)

    def matrix(self) -> Tensor:
        """float32 [F, C] as in open_clip: the logits are `scale * unit_embeddings @ matrix`."""
        gain, shift = self.contents.calibration()
        return self.contents.weights.dense().mul_(gain).add_(shift).T.to(self.device)

    def predict(self, images: Any, k: int = 5, *, progress: bool = True) -> Prediction:
        """Classify paths, folders, PIL images or uint8 arrays, singly or in a list."""
        sources = as_image_list(images)
        parts = []
        with progress_bar("Classifying", len(sources), progress and len(sources) > 1) as advance:
            for part in self.predict_batches(sources, k):
                parts.append(part)
                advance(len(part))
        errors = [error for part in parts for error in part.errors]
        if failed := [error for error in errors if error]:
            log.warning(
                "%d of %d images failed; the first: %s", len(failed), len(errors), failed[0]
            )
        columns = zip(*((p.indices, p.logits, p.probabilities) for p in parts), strict=True)
        indices, logits, probabilities = map(torch.cat, columns)
        return Prediction(indices, logits, probabilities, errors, self.contents.vocabulary)

    def predict_batches(self, images: Any, k: int = 5) -> Iterator[Prediction]:
        """As `predict`, but a batch at a time and in input order, so that memory stays flat."""
        k = as_count("k", k)
        groups = self.encoder.groups_of(as_image_list(images))
        for embeddings, errors in self.encoder.embed_groups(groups or [[]]):
            yield Prediction.of(self.head(embeddings, k), errors, self.contents.vocabulary)

    def predict_embeddings(self, embeddings: Any, k: int = 5) -> Prediction:
        """Classify image embeddings [B, F] or [F], as a tensor or an array, of any length."""
        top = self.head(as_embeddings(embeddings).to(self.device), k)
        return Prediction.of(top, None, self.contents.vocabulary)

    def add(
        self,
        labels: Labels,
        *,
        prompts: Prompts = None,
        progress: bool = True,
        checkpoints: PathLike | None = None,
    ) -> "Classifier":
        """A classifier with more classes. The centre stays, so no existing logit changes."""
        old, added = self.contents, as_vocabulary(labels)
        vocabulary = old.vocabulary.joined(added)
        if old.templates is None and prompts is None:
            raise PreferError(
                "this classifier was built from prompts; the new labels need some too"
            )
        templates = old.templates if old.templates and prompts is None else None
        class_prompts = ClassPrompts(added, templates, prompts, domains=self.method != "zero-shot")
        self._check_model(self.encoder.full_identity)
        report_repeats(vocabulary)
        class_prompts.report(self.encoder, is_whole=False)
        source = EncodedPrompts(class_prompts, self.encoder)
        builder = Builder(
            source, old.rule, old.weights.dtype, self.backend, World(), progress, checkpoints
        )
        return self._with(state.join(old, builder.build(old), vocabulary))

    def adapt(
        self,
        images: adapting.Examples,
        labels: adapting.ExampleLabels | None = None,
        *,
        progress: bool = True,
    ) -> "Classifier":
        """A classifier that has learned from these pictures, or from their embeddings [N, F].

        `labels` gives each one's class, by name, id or position, or None where it is not known.
        """
        return self._with(adapting.adapt(self, images, labels, progress))

    def subset(self, classes: Classes) -> "Classifier":
        """A classifier of these classes alone, by name, id, position or mask, in this order."""
        positions = find_classes(self.contents.vocabulary, classes)
        return self._with(state.take(self.contents, positions))

    def remove(self, classes: Classes) -> "Classifier":
        """A classifier without these classes, given by name, id, position or mask."""
        dropped = set(find_classes(self.contents.vocabulary, classes))
        kept = [position for position in range(len(self)) if position not in dropped]
        return self._with(state.take(self.contents, kept))

    def _with(self, contents: state.Contents) -> "Classifier":
        model = self.__dict__.get("encoder", self._source)
        return type(self)(contents, model, self.device, self.precision, self.backend)


def _device_for(model: "ModelSource | None", device: DeviceLike) -> torch.device:
    """Work happens where the caller's model already is, unless they say otherwise."""
    if device is None and isinstance(model, Encoder):
        return model.device
    if device is None and isinstance(model, torch.nn.Module):
        device = next((parameter.device for parameter in model.parameters()), None)
    return resolve_device(device)


def _as_encoder(model: ModelSource, device: torch.device, precision: Precision) -> Encoder:
    if not isinstance(model, Encoder):
        return Encoder(model, device=device, precision=precision)
    if model.device != device or precision not in ("auto", model.precision):
        raise PreferError("an Encoder has its own device and precision; give those to the Encoder")
    return model
