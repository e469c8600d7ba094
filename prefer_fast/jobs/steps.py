"""The pieces that a job's input is cut into.

Ranks take parts in turn. A part is what one reader goes through in order: a few files, a shard or
a row group. It yields steps, each of which is computed, and kept for resuming, as one.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import torch

from prefer_fast.encoders import Encoder, ImageBatch, ModelIdentity
from prefer_fast.images.decode import Encoded, ImageSource, Unreadable

KeyType: TypeAlias = type[str] | type[int] | None

_STEP_BYTES = 128 << 20
_EMBEDDINGS_A_STEP = 4096
_ANSWERS_A_STEP = 1 << 20


class Origin(NamedTuple):
    """Which image a row of results is about."""

    path: str
    shard: str | None = None
    key: str | int | None = None


class Step(NamedTuple):
    origins: list[Origin]
    content: Sequence[ImageSource] | ImageBatch  # pictures, or embeddings made earlier
    inputs: object  # what changes if the content does


class Plan(NamedTuple):
    model: ModelIdentity
    pictures_a_step: int
    embeddings_a_step: int

    @classmethod
    def of(cls, model: ModelIdentity, encoder: Encoder | None, k: int = 1) -> "Plan":
        embeddings = max(1, min(_EMBEDDINGS_A_STEP, _ANSWERS_A_STEP // k))
        return cls(model, encoder.images_a_step if encoder else embeddings, embeddings)

    def no_embeddings(self, errors: list[str | None]) -> ImageBatch:
        shape = len(errors), self.model.channels
        return ImageBatch(torch.full(shape, torch.nan, dtype=torch.float32, device="cpu"), errors)


Part: TypeAlias = Callable[[], Iterable[Step]]


class Input(Protocol):
    rows: int | None  # None where only reading it tells
    key_type: KeyType
    has_pictures: bool
    has_embeddings: bool  # a table that cannot be opened has neither

    def identify(self) -> object:
        """What must be the same on every rank, as JSON holds it."""

    def parts(self, plan: Plan) -> list[Part]:
        """Refuses embeddings that are not the plan's model's."""


def version_of(path: str | Path) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116 (a million Path objects would cost seconds)
    except (OSError, ValueError):
        return None
    # The change time notices a mended permission, and a replacement that kept size and date.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def picture_steps(
    pictures: Iterable[tuple[Origin, ImageSource]], place: object, plan: Plan
) -> Iterator[Step]:
    """Steps of bounded size. `place` says where the pictures come from, and in which version."""
    origins: list[Origin] = []
    sources: list[ImageSource] = []
    start = size = 0

    def step() -> Step:
        files = [version_of(source) for source in sources if isinstance(source, str)]
        inputs = [place, start, origins, files]
        if all(isinstance(source, Unreadable) for source in sources):  # these need no model
            return Step(
                origins, plan.no_embeddings([getattr(s, "cause", "") for s in sources]), inputs
            )
        return Step(origins, sources, inputs)

    for origin, source in pictures:
        origins.append(origin)
        sources.append(source)
        size += len(source.data) if isinstance(source, Encoded) else 0
        if len(sources) == plan.pictures_a_step or size >= _STEP_BYTES:
            yield step()
            origins, sources, start, size = [], [], start + len(sources), 0
    if sources:
        yield step()
