"""The classifier: build it from labels, keep it, change its labels and run it."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from prefer_fast import choices, ops
from prefer_fast.choices import Backend, Precision
from prefer_fast.classifier import adapting, file_format, state
from prefer_fast.classifier.asking import Answerer, Question, answerer_for
from prefer_fast.classifier.build import Builder
from prefer_fast.classifier.choosing import Classes, find_classes
from prefer_fast.classifier.class_sources import EncodedPrompts, GivenEmbeddings
from prefer_fast.classifier.head import Head
from prefer_fast.classifier.prediction import Prediction
from prefer_fast.encoders import Encoder, ModelIdentity, ModelSource, as_encoder, device_for
from prefer_fast.encoders.class_prompts import ClassPrompts, Prompts, Templates
from prefer_fast.encoders.embedding_files import as_embeddings
from prefer_fast.encoders.quick_start import QuickEncoder
from prefer_fast.errors import PreferError
from prefer_fast.images import Images, stream_images
from prefer_fast.images.decode import ImageSource, name_of
from prefer_fast.labels import Labels, Vocabulary, as_vocabulary, report_repeats
from prefer_fast.ops.inputs import Array, as_count
from prefer_fast.runtime.devices import DeviceLike, resolve_device
from prefer_fast.runtime.distributed import World, join_world
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.progress import progress_bar

log = logging.getLogger("prefer_fast")

_MOST_ANSWERERS = 8


class Classifier:
    """Make one with `build`, `from_embeddings` or `load`.

    It never changes, so threads can share it. The model is loaded when it is first needed.
    """

    def __init__(
        self,
        contents: state.Contents,
        model: ModelSource | None = None,
        device: DeviceLike = None,
        precision: Precision = "auto",
        backend: Backend = "auto",
    ) -> None:
        self.contents = contents
        self.device = device_for(model, device)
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
        verbatim: bool = False,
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
            labels: Names, a mapping of id to name, the `Path` of a label file, a DataFrame, or
                dicts with a `name` and perhaps an `id`, `prompt`, `synonyms` and `parent`.
            model: An open_clip name, a Hugging Face repository, a folder, a loaded model, an
                `Encoder`, or an object that follows `EncoderProtocol`.
            method: `stable`, the `paper`'s recipe, or `ensemble` or `zero-shot` with no mask.
            keep: Channels for each class, as a count (int) or a share (float). By default the
                method decides.
            elbow: How `paper` finds its cut.
            score: Which terms `paper`'s score has.
            templates: Sentences with `{}` for the label, or a file of them; 30 are built in.
            prompts: Each label's own sentences instead, or a prompt file.
            verbatim: Encode each label just as it is, with no template.
            weights: The type that weights are stored in.
            calibration: Unlabelled pictures or their embeddings, for `stable` to fit its masks to.
            device: By default the model's own, or else CUDA where there is one.
            precision: What the encoders compute in.
            backend: `auto` is Triton on a GPU, Numba on an x86 CPU, and otherwise PyTorch.
            progress: Whether to show a bar on a terminal.
            checkpoints: A folder for finished steps, from which a killed build resumes.
            distributed: True under torchrun, where every rank makes this call.
        """
        method = "ensemble" if verbatim and method == "zero-shot" else method  # of one text
        rule, vocabulary = ops.Rule(method, keep, elbow, score), as_vocabulary(labels)
        choices.check_choice("weights", weights, choices.WeightType)
        class_prompts = ClassPrompts(
            vocabulary, templates, prompts, domains=method != "zero-shot", verbatim=verbatim
        )
        world = join_world(distributed)
        device = device_for(model, device, world)
        ops.resolve_backend(backend, device)
        encoder = as_encoder(model, device, precision)
        if world.is_main:
            report_repeats(vocabulary)
            class_prompts.report(encoder, is_whole=True)
        source, dtype = EncodedPrompts(class_prompts, encoder), getattr(torch, weights)
        builder = Builder(source, rule, dtype, backend, world, progress, checkpoints, calibration)
        return cls(builder.build(), encoder, device, precision, backend)

    @classmethod
    def from_embeddings(
        cls,
        labels: Labels,
        class_embeddings: Array,
        domain_embeddings: Array | None = None,
        *,
        method: choices.Method = "stable",
        keep: int | float | None = None,
        elbow: choices.Elbow = "chord",
        score: choices.Score = "combined",
        weights: choices.WeightType = "float16",
        calibration: Array | PathLike | None = None,
        scale: float = 100.0,
        device: DeviceLike = None,
        backend: Backend = "auto",
        progress: bool = True,
    ) -> "Classifier":
        """A classifier with no model, from text embeddings that are scaled to unit length here.

        Args:
            labels: As for `build`, in the order of the rows.
            class_embeddings: [C, F], a tensor or an array, which may be memory-mapped.
            domain_embeddings: [C, D, F] likewise: each class in D domains.
            calibration: Unlabelled image embeddings [N, F], or a file of them, as for `build`.
            scale: What cosines are multiplied by before the softmax.

        The other arguments are as for `build`.
        """
        rule, vocabulary = ops.Rule(method, keep, elbow, score), as_vocabulary(labels)
        choices.check_choice("weights", weights, choices.WeightType)
        if domain_embeddings is None and method == "paper":
            raise PreferError("the paper method needs domain_embeddings")
        device = resolve_device(device)
        source = GivenEmbeddings(vocabulary, class_embeddings, domain_embeddings, scale, device)
        report_repeats(vocabulary)
        builder = Builder(
            source, rule, getattr(torch, weights), backend, World(), progress, None, calibration
        )
        return cls(builder.build(), None, device, "auto", backend)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        model: ModelSource | None = None,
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
    def vocabulary(self) -> Vocabulary:
        """The labels with their ids, prompts, synonyms and parents."""
        return self.contents.vocabulary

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
            name: value
            for name, value in vars(self).items()
            if name not in ("encoder", "head", "_answerers")
        }

    def __repr__(self) -> str:
        return f"Classifier({len(self):,} labels, {self.model}, {self.method}, {self.device})"

    @cached_property
    def encoder(self) -> Encoder:
        if self._source is None:
            lack = "'s model has no name" if self.model.is_known else " was made from embeddings"
            raise PreferError(f"this classifier{lack}; load it with model= or --model")
        is_as_saved = isinstance(self._source, str) and self._source == self.model.name
        if is_as_saved and (quick := QuickEncoder.find(self.model, self.device, self.precision)):
            return quick
        encoder = as_encoder(self._source, self.device, self.precision)
        self._check_model(encoder.image_identity)
        return encoder

    def _check_model(self, model: ModelIdentity) -> None:
        if difference := model.difference(self.model):
            raise PreferError(
                f"{model} does not have the {difference} that this classifier was built with, "
                f"which came from {self.model}"
            )

    def as_module(
        self, *, level: int | None = None, confidence: float | None = None
    ) -> torch.nn.Module:
        """A new module on this device: `module(embeddings, k=5)` takes [B, F] and gives the top k.

        `level` and `confidence` are as for `predict`. Its `labels` are what its indices point into.
        """
        own = self.contents.head(self.backend, as_buffers=True).to(self.device)
        question = Question(level=level, confidence=confidence)
        module, vocabulary = answerer_for(question, own, self.vocabulary)
        vars(module)["labels"] = vocabulary.names
        return module

    @cached_property
    def head(self) -> Head:
        return self.contents.head(self.backend).to(self.device)

    @cached_property
    def _answerers(self) -> dict[object, Answerer]:
        return {}

    def _answer(
        self,
        embeddings: Tensor,
        question: Question,
        errors: list[str | None] | None = None,
        paths: list[str | None] | None = None,
    ) -> Prediction:
        kind, made = (question.level, question.confidence), self._answerers
        if (answerer := made.get(kind)) is None:
            if len(made) > _MOST_ANSWERERS:  # a sweep over confidences would fill the memory
                made.clear()
            answerer = made[kind] = answerer_for(question, self.head, self.vocabulary)
        top = answerer.head(embeddings, question.k)
        return Prediction.of(
            top, answerer.vocabulary, self.model, question.min_score, errors, paths
        )

    def matrix(self) -> Tensor:
        """float32 [F, C] as in open_clip: the logits are `scale * unit_embeddings @ matrix`."""
        gain, shift = self.contents.calibration()
        return self.contents.weights.dense().mul_(gain).add_(shift).T.to(self.device)

    def predict(
        self,
        images: Images,
        k: int = 5,
        *,
        level: int | None = None,
        confidence: float | None = None,
        min_score: float | None = None,
        progress: bool = True,
    ) -> Prediction:
        """Classify images.

        Args:
            images: Paths, folders, PIL images, uint8 arrays, encoded bytes, open binary files or
                Hugging Face's `{"bytes", "path"}` values, singly or from any iterable.
            k: How many labels each image gets.
            level: Answer with the nodes on this level of the labels' tree, where 1 is the top. Each
                has the summed probability of the classes below it.
            confidence: Instead give one label, the deepest node that is at least this probable.
            min_score: Drop each label whose cosine is lower, so that an image may get none.
            progress: Whether to show a bar on a terminal.
        """
        question = Question(k, level, confidence, min_score)
        sources, total = stream_images(images)
        parts = []
        with progress_bar("Classifying", total, progress and total != 1) as advance:
            for part in self._predict_stream(sources, question, None):
                parts.append(part)
                advance(len(part))
        none = torch.empty(0, self.model.channels, device=self.device)
        whole = Prediction.cat(parts) if parts else self._answer(none, question)
        if failed := [error for error in whole.errors if error]:
            log.warning("%d of %d images failed; the first: %s", len(failed), len(whole), failed[0])
        return whole

    def predict_batches(
        self,
        images: Images,
        k: int = 5,
        *,
        batch_size: int | None = None,
        level: int | None = None,
        confidence: float | None = None,
        min_score: float | None = None,
    ) -> Iterator[Prediction]:
        """As `predict`, but `batch_size` images at a time, reading at most two batches ahead.

        By default a batch is 32 images on a CPU and 2,048 on a GPU.
        """
        question = Question(k, level, confidence, min_score)
        size = None if batch_size is None else as_count("batch_size", batch_size)
        return self._predict_stream(stream_images(images).sources, question, size)

    def _predict_stream(
        self, sources: Iterator[ImageSource], question: Question, size: int | None
    ) -> Iterator[Prediction]:
        question.check_fits(self.vocabulary)
        size = size or self.encoder.images_a_step
        names: deque[str | None] = deque()

        def noted(source: ImageSource) -> ImageSource:
            names.append(name_of(source))
            return source

        groups = (map(noted, chain([first], islice(sources, size - 1))) for first in sources)
        return (
            self._answer(embeddings, question, errors, [names.popleft() for _ in errors])
            for embeddings, errors in self.encoder.embed_groups(groups, ahead=2 * size)
        )

    def predict_embeddings(
        self,
        embeddings: Array | Sequence[float] | Sequence[Sequence[float]],
        k: int = 5,
        *,
        level: int | None = None,
        confidence: float | None = None,
        min_score: float | None = None,
    ) -> Prediction:
        """As `predict`, from image embeddings [B, F] or [F] of any length."""
        question = Question(k, level, confidence, min_score)
        return self._answer(as_embeddings(embeddings).to(self.device), question)

    def add(
        self,
        labels: Labels,
        *,
        prompts: Prompts = None,
        progress: bool = True,
        checkpoints: PathLike | None = None,
    ) -> "Classifier":
        """A classifier with more classes. The centre stays, so no existing logit changes.

        The arguments are as for `build`.
        """
        old, added = self.contents, as_vocabulary(labels)
        vocabulary = old.vocabulary.joined(added)
        if not self.model.is_known:
            raise PreferError("this classifier was made from embeddings, so it cannot add labels")
        if old.templates is None and prompts is None:
            raise PreferError(
                "this classifier was built from prompts; the new labels need some too"
            )
        templates = old.templates if old.templates and prompts is None else None
        domains = self.method != "zero-shot"
        verbatim = domains and old.templates == []
        class_prompts = ClassPrompts(added, templates, prompts, domains=domains, verbatim=verbatim)
        self._check_model(self.encoder.full_identity)
        report_repeats(vocabulary)
        class_prompts.report(self.encoder, is_whole=False)
        source = EncodedPrompts(class_prompts, self.encoder)
        builder = Builder(
            source, old.rule, old.weights.dtype, self.backend, World(), progress, checkpoints
        )
        return self.with_contents(state.join(old, builder.build(old), vocabulary))

    def adapt(
        self,
        images: adapting.Examples,
        labels: adapting.ExampleLabels | None = None,
        *,
        progress: bool = True,
    ) -> "Classifier":
        """A classifier that has learned from these pictures, or from their embeddings [N, F].

        Args:
            images: What `predict` takes, or embeddings or their file; 16 or more if unlabelled.
            labels: Each one's class by name, id or position, or None where it is not known.
            progress: Whether to show a bar on a terminal.
        """
        return self.with_contents(adapting.adapt(self, images, labels, progress))

    def subset(self, classes: Classes) -> "Classifier":
        """A classifier of these classes alone, by name, id, position or mask, in this order."""
        positions = find_classes(self.contents.vocabulary, classes)
        return self.with_contents(state.take(self.contents, positions))

    def remove(self, classes: Classes) -> "Classifier":
        """A classifier without these classes, given by name, id, position or mask."""
        dropped = set(find_classes(self.contents.vocabulary, classes))
        kept = [position for position in range(len(self)) if position not in dropped]
        return self.with_contents(state.take(self.contents, kept))

    def with_contents(self, contents: state.Contents) -> "Classifier":
        """Other classes or weights, with this one's model and settings."""
        model = self.__dict__.get("encoder", self._source)
        return type(self)(contents, model, self.device, self.precision, self.backend)
