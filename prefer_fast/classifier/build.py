"""Prompts to weights, a chunk of classes at a time, so that [C, D, F] is never held."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import reduce

import torch
from torch import Tensor

from prefer_fast import ops
from prefer_fast.choices import Backend
from prefer_fast.classifier.class_sources import ClassSource
from prefer_fast.classifier.examples import FEWEST_PICTURES, Examples, Pictures
from prefer_fast.classifier.state import Contents
from prefer_fast.encoders import Encoder
from prefer_fast.errors import PreferError
from prefer_fast.runtime.checkpoints import replay
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.progress import progress_bar
from prefer_fast.runtime.tensor_file import TensorRecord, content_hash

log = logging.getLogger("prefer_fast")


@dataclass(frozen=True)
class Builder:
    source: ClassSource
    rule: ops.Rule
    dtype: torch.dtype
    backend: Backend
    world: World
    progress: bool
    checkpoints: PathLike | None
    calibration: Examples | None = None

    def build(self, base: Contents | None = None) -> Contents:
        """Classes that will join a `base` classifier take its centre and its calibration."""
        world, source, chunks = self.world, self.source, self.source.chunks
        self.rule.budget(source.model.channels)
        images = self._calibration_images()
        if world.size > 1:
            steps = [content_hash(self._inputs(chunk)) for chunk in chunks]
            world.agree("their labels or settings", content_hash([steps, images is None]))
        summaries, (mean, plain_mean) = self._summarise_share()
        centre = centre_for(self.rule, mean.clone()) if base is None else base.centre
        spread = None if base is None else base.spread
        if images is not None:
            spread = self._spread(images, summaries, centre)
        refit = refit_for(self.rule, spread, self._projection(), source.device)
        own = (self._pack(summaries.popleft(), centre, refit) for _ in world.own_steps(chunks))
        parts, counts = zip(*world.in_order(own, len(chunks)), strict=True)
        return Contents(
            vocabulary=source.vocabulary,
            model=source.model,
            rule=self.rule,
            templates=source.templates,
            weights=ops.PackedWeights.cat(parts),
            counts=torch.cat(counts),
            centre=centre,
            plain_centre=plain_mean.clone() if self._needs_calibration() else None,
            spread=spread,
        )

    def _calibration_images(self) -> Tensor | None:
        """Before the labels, so that a mistake in the pictures shows before the long work."""
        if self.calibration is None:
            return None
        self.rule.check_stable("calibration")
        pictures = Pictures(self.calibration, self.source.model)
        images = pictures.embed(self._encoder, self.progress and self.world.is_main).embeddings
        if len(images) < FEWEST_PICTURES:
            raise PreferError(
                f"calibration needs at least {FEWEST_PICTURES} pictures; got {len(images)}"
            )
        return images

    def _encoder(self) -> Encoder:
        if self.source.encoder is None:
            raise PreferError("there is no model to encode pictures, so give their embeddings")
        return self.source.encoder

    def _projection(self) -> Tensor | None:
        return None if self.source.encoder is None else self.source.encoder.image_projection

    def _spread(
        self, images: Tensor, summaries: Iterable[dict[str, Tensor]], centre: Tensor
    ) -> ops.PackedWeights:
        device = self.source.device
        own = (
            ops.class_covariance(tensors["embeddings"].to(device), centre.to(device)).cpu()
            for tensors in summaries
        )
        classes = reduce(torch.add, self.world.in_order(own, len(self.source.chunks)))
        # Every rank takes the first one's, since their encoders may round differently.
        return self.world.gather(stored_spread(images, classes, self._projection()))[0]

    def _needs_calibration(self) -> bool:
        is_sigmoid = self.source.model.bias is not None
        return is_sigmoid and self.rule.method in ("stable", "ensemble")

    def _inputs(self, chunk: range) -> list[object]:
        return [asdict(self.rule), str(self.dtype), self.source.inputs(chunk)]

    def _summarise_share(self) -> tuple[deque[dict[str, Tensor]], Tensor]:
        """This rank's summaries, kept on the host, and two means [2, F] of all classes.

        The first is of the summaries' embeddings, and the second of the plain prompts'.
        """
        summaries: deque[dict[str, Tensor]] = deque()
        chunks = self.source.chunks

        def totals() -> Iterator[tuple[Tensor, int]]:
            for tensors, notes in replay(
                self.world.own_steps(chunks),
                self._summarise,
                self._inputs,
                self.checkpoints if len(chunks) > 1 else None,
            ):
                summaries.append(tensors)
                yield tensors["total"], notes["cut_prompts"]

        classes, cut_prompts = len(self.source.vocabulary), 0
        total = torch.zeros(2, self.source.model.channels, dtype=torch.float64, device="cpu")
        with progress_bar(
            "Encoding labels", classes, self.progress and self.world.is_main
        ) as advance:
            results = self.world.in_order(totals(), len(chunks))
            for chunk, (subtotal, cut) in zip(chunks, results, strict=True):
                total += subtotal
                cut_prompts += cut
                advance(len(chunk))
        if cut_prompts and self.world.is_main:
            log.warning(
                "%d prompts are longer than the model's context, and were cut at the end",
                cut_prompts,
            )
        return summaries, (total / classes).float()

    def _summarise(self, missing: Iterable[range]) -> Iterator[TensorRecord]:
        chunks = list(missing)
        for chunk, embedded in zip(chunks, self.source.embed(chunks), strict=True):
            tensors: dict[str, Tensor] = {}
            for rows, plain, domains in embedded.groups:
                summary = ops.summarise(plain, domains, self.rule, backend=self.backend)
                for name, part in summary._asdict().items():
                    if part is None:
                        continue
                    if name not in tensors:
                        tensors[name] = part.new_empty(len(chunk), part.shape[1])
                    tensors[name][rows] = part
            plain = torch.cat([group.class_embeddings for group in embedded.groups])
            tensors["total"] = torch.stack([tensors["embeddings"], plain]).sum(
                1, dtype=torch.float64
            )
            on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
            yield TensorRecord(on_host, {"cut_prompts": embedded.cut_prompts})

    def _pack(
        self, tensors: dict[str, Tensor], centre: Tensor, refit: ops.Refit | None
    ) -> tuple[ops.PackedWeights, Tensor]:
        on_device = {name: tensor.to(self.source.device) for name, tensor in tensors.items()}
        summary = ops.Summary(on_device["embeddings"], on_device.get("evidence"))
        centre = centre.to(self.source.device)
        packed, counts = pack_classes(summary, self.rule, centre, refit, self.dtype, self.backend)
        return packed.to("cpu"), counts.to("cpu", torch.int16)


def centre_for(rule: ops.Rule, mean: Tensor) -> Tensor:
    """What is taken out of every class's weights, [F], given the mean of their embeddings.

    The paper masks the embeddings as they are. For the unmasked methods a centre changes no logit,
    and leaves less for the stored type to round.
    """
    return torch.zeros_like(mean) if rule.method == "paper" else mean


def stored_spread(
    images: Tensor, class_covariance: Tensor, projection: Tensor | None
) -> ops.PackedWeights:
    """Rounded as the file holds it, so that later labels are refitted just as the first were."""
    spread = ops.image_spread(images, class_covariance, projection)
    return ops.pack_weights(spread, dtype=torch.int8, layout="dense")


def refit_for(
    rule: ops.Rule,
    spread: ops.PackedWeights | None,
    projection: Tensor | None,
    device: torch.device,
) -> ops.Refit | None:
    """`stable` refits to the user's pictures, or else to the model's projection, if it has one."""
    rows = projection if spread is None else spread.dense()
    return ops.Refit(rows, device) if rule.method == "stable" and rows is not None else None


def pack_classes(
    summary: ops.Summary,
    rule: ops.Rule,
    centre: Tensor,
    refit: ops.Refit | None,
    dtype: torch.dtype,
    backend: Backend,
) -> tuple[ops.PackedWeights, Tensor]:
    """These classes' weights as a classifier stores them, and their counts of channels [C]."""
    stable_centre = centre if rule.method == "stable" else None
    selection = ops.select(summary, rule, centre=stable_centre, refit=refit, backend=backend)
    weights = selection.weights if rule.selects else selection.weights - centre
    return ops.pack_weights(weights, dtype=dtype), selection.counts
