"""One data set and one model: prompts embedded once, then any number of methods scored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefer_fast import ops
from prefer_fast.choices import WeightType
from prefer_fast.classifier.build import centre_for, pack_classes, refit_for, stored_spread
from prefer_fast.classifier.state import Contents
from prefer_fast.encoders import Encoder
from prefer_fast.encoders.class_prompts import ClassPrompts
from prefer_fast.evaluation.datasets import Dataset
from prefer_fast.evaluation.settings import Settings
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.runtime.progress import progress_bar


@dataclass(frozen=True)
class Variant:
    """One way to build a classifier."""

    rule: ops.Rule = field(default_factory=ops.Rule)
    weights: WeightType = "float16"

    def __str__(self) -> str:
        rule, keep = self.rule, self.rule.keep
        details = (
            rule.method,
            rule.score != "combined" and f"{rule.score} only",
            rule.elbow != "chord" and rule.elbow,
            keep and f"keep {f'{100 * keep:g}%' if isinstance(keep, float) else keep}",
            self.weights != "float16" and self.weights,
        )
        return ", ".join(str(detail) for detail in details if detail)


class Outcome(NamedTuple):
    """For each domain, bool [n]: whether the true class came first, and among the first five."""

    top1: list[np.ndarray]
    top5: list[np.ndarray]
    kept: float  # percent of channels


class Evaluator:
    def __init__(
        self,
        dataset: Dataset,
        class_prompts: ClassPrompts,
        encoder: Encoder,
        settings: Settings,
        usual_prompts: int | None = None,
    ) -> None:
        """A build uses the first `usual_prompts`; any others are only there to be drawn from."""
        self.dataset, self.images = dataset.embed(encoder, settings)
        self.encoder, self.settings = encoder, settings
        self.labels = torch.from_numpy(self.dataset.labelling.labels)
        domains = self.dataset.labelling.domains
        self.domains = {str(name): np.flatnonzero(domains == name) for name in np.unique(domains)}
        self.notes = list(self.dataset.labelling.notes)
        self._usual_prompts = usual_prompts
        self._groups: list[tuple[Tensor, Tensor]] = []
        self._order = self._embed(class_prompts)
        self._outcomes: dict[Variant, Outcome] = {}

    def _embed(self, class_prompts: ClassPrompts) -> Tensor:
        """Fill `_groups`. Returns each class's row, [C], in those groups laid end to end."""
        chunks, classes, cut_prompts = class_prompts.chunks(self.encoder.device), [], 0
        total = len(class_prompts.vocabulary)
        with progress_bar("Encoding labels", total, self.settings.progress) as advance:
            for chunk, embedded in zip(
                chunks, class_prompts.embed(self.encoder, chunks), strict=True
            ):
                positions = torch.arange(chunk.start, chunk.stop, device=self.encoder.device)
                classes += [positions[group.rows] for group in embedded.groups]
                self._groups += [(plain, domains) for _, plain, domains in embedded.groups]
                cut_prompts += embedded.cut_prompts
                advance(len(chunk))
        if cut_prompts:
            self.notes.append(f"{cut_prompts:,} prompts were cut to fit the model's context.")
        return torch.cat(classes).argsort()

    @property
    def fewest_prompts(self) -> int:
        """The most domain prompts that can be drawn for every class."""
        return min(domains.shape[1] for _, domains in self._groups)

    def select(self, rule: ops.Rule) -> ops.Selection:
        refit = refit_for(rule, None, self.encoder.image_projection, self.encoder.device)
        summary = self._summarise(rule, None)
        return ops.select(summary, rule, refit=refit, backend=self.settings.backend)

    def _summarise(self, rule: ops.Rule, draw: tuple[int, int] | None) -> ops.Summary:
        """A `draw` of (count, seed) takes that many of each class's prompts at random."""
        backend, parts = self.settings.backend, []
        for plain, domains in self._groups:
            chosen: slice | list[int] = slice(self._usual_prompts)
            if draw:
                count, seed = draw
                generator = np.random.default_rng([seed, count])
                chosen = sorted(generator.permutation(domains.shape[1])[:count].tolist())
            parts.append(ops.summarise(plain, domains[:, chosen], rule, backend=backend))
        embeddings, evidence = zip(*parts, strict=True)
        return ops.Summary(
            torch.cat(embeddings)[self._order],
            torch.cat(evidence)[self._order] if rule.selects else None,
        )

    def run(self, variant: Variant, draw: tuple[int, int] | None = None) -> Outcome:
        """How the classifier that `build` would make does on the images."""
        if draw:
            return self._score(variant, draw)
        if variant not in self._outcomes:
            self._outcomes[variant] = self._score(variant, None)
        return self._outcomes[variant]

    def _score(self, variant: Variant, draw: tuple[int, int] | None) -> Outcome:
        contents = self.build(variant, draw)
        matches = self.matches(contents, slice(None), 5)
        among_five = np.asarray(matches.any(1))
        return Outcome(
            top1=[matches[rows, 0] for rows in self.domains.values()],
            top5=[among_five[rows] for rows in self.domains.values()],
            kept=percent_kept(contents),
        )

    def build(
        self,
        variant: Variant,
        draw: tuple[int, int] | None = None,
        calibration: np.ndarray | None = None,
    ) -> Contents:
        """What `Classifier.build` would make. `calibration` gives the rows of some images."""
        rule, dtype, backend = variant.rule, getattr(torch, variant.weights), self.settings.backend
        summary, projection = self._summarise(rule, draw), self.encoder.image_projection
        mean = summary.embeddings.mean(0, dtype=torch.float64).float()  # as a build sums them
        centre, spread = centre_for(rule, mean), None
        if calibration is not None:
            classes = ops.class_covariance(summary.embeddings, centre)
            spread = stored_spread(self.images[calibration], classes, projection)
        refit = refit_for(rule, spread, projection, centre.device)
        packed, counts = pack_classes(summary, rule, centre, refit, dtype, backend)
        vocabulary, model = self.dataset.labelling.vocabulary, self.encoder.identity
        return Contents(vocabulary, model, rule, None, packed.to("cpu"), counts.cpu(), centre.cpu())

    def matches(self, contents: Contents, rows: np.ndarray | slice, k: int = 1) -> np.ndarray:
        """For these images, bool [n, k]: whether each of the k best classes is the true one."""
        device, images = self.encoder.device, self.images[rows]
        head = contents.head(self.settings.backend).to(device)
        parts = row_chunks(len(images), images.shape[1], device)
        best = [head(images[part].to(device), k).indices for part in parts]
        return (torch.cat(best).cpu() == self.labels[rows, None]).numpy()

    def halves(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Two seeded random halves of `rows`, in both orders."""
        shuffled = np.random.default_rng(self.settings.seed).permutation(rows)
        yield shuffled[::2], shuffled[1::2]
        yield shuffled[1::2], shuffled[::2]


def percent_kept(contents: Contents) -> float:
    return 100 * int(contents.counts.sum()) / math.prod(contents.weights.shape)
