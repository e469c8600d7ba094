"""Work through a job's steps: each rank its share, reusing what an earlier run finished."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from prefer_fast.encoders import Encoder, ImageBatch
from prefer_fast.errors import PreferError
from prefer_fast.jobs.steps import Input, KeyType, Origin, Part, Plan, Step
from prefer_fast.runtime.checkpoints import replay
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.prefetch import paired
from prefer_fast.runtime.progress import progress_bar
from prefer_fast.runtime.tensor_file import TensorRecord, content_hash


class Result(NamedTuple):
    origins: list[Origin]
    record: TensorRecord


@dataclass
class JobReport:
    """On ranks other than 0, which see no results, both counts are zero."""

    images: int = 0
    failed: int = 0

    def add(self, errors: list[str | None]) -> None:
        self.images += len(errors)
        self.failed += len(errors) - errors.count(None)


@dataclass(frozen=True)
class Job:
    inputs: Sequence[Input]
    plan: Plan
    encoder: Encoder | None  # None where no input has pictures
    world: World = World()  # noqa: RUF009 (it is frozen)
    checkpoints: Path | None = None
    progress: bool = False

    @property
    def key_type(self) -> KeyType:
        types = {one.key_type for one in self.inputs if one.rows != 0 and one.key_type}
        return str if str in types else int if types else None

    def run(
        self,
        title: str,
        finish: Callable[[Step, ImageBatch], TensorRecord],
        settings: object,
        to_all_ranks: bool = False,
    ) -> Iterator[Result]:
        """Every step's `finish`, in order, on rank 0. `settings` is all else that it depends on."""
        world = self.world
        parts = [part for one in self.inputs for part in one.parts(self.plan)]
        if world.size > 1:
            given = content_hash([one.identify() for one in self.inputs])
            world.agree("their images or settings", (given, self.plan[1:], settings))
        if self.checkpoints and self.encoder:
            settings = [settings, self.encoder.digest]

        def compute(steps: Iterable[Step]) -> Iterator[TensorRecord]:
            return (finish(*embedded) for embedded in self._embed(steps))

        def records(marked: Iterator[tuple[Step, bool]]) -> Iterator[TensorRecord]:
            steps = (step for step, _ in marked)
            return replay(steps, compute, lambda step: [settings, step.inputs], self.checkpoints)

        marked = chain.from_iterable(map(self._marked_steps, world.own_steps(parts)))
        own = ((Result(step.origins, done), last) for (step, last), done in paired(records, marked))
        return self._tracked(world.parts_in_order(own, len(parts), to_all_ranks), title)

    def _marked_steps(self, part: Part) -> Iterator[tuple[Step, bool]]:
        """One step or more, each with whether it is the last."""
        steps = iter(part())
        first = next(steps, None) or Step([], self.plan.no_embeddings([]), None)
        for step, following in pairwise(chain([first], steps, [None])):
            assert step is not None
            yield step, following is None

    def _embed(self, steps: Iterable[Step]) -> Iterator[tuple[Step, ImageBatch]]:
        for are_embedded, run in groupby(steps, lambda step: isinstance(step.content, ImageBatch)):
            if are_embedded:
                yield from ((step, step.content) for step in run)  # type: ignore[misc]
                continue
            yield from paired(self._encode, run)

    def _encode(self, steps: Iterator[Step]) -> Iterator[ImageBatch]:
        assert self.encoder is not None
        return self.encoder.embed_groups(step.content for step in steps)

    def _tracked(self, results: Iterable[Result], title: str) -> Iterator[Result]:
        counts = [one.rows for one in self.inputs]
        total = None if None in counts else sum(filter(None, counts))
        as_text = self.key_type is str and any(one.key_type is int for one in self.inputs)
        is_empty = total != 0 and self.world.is_main
        with progress_bar(title, total, self.progress and self.world.is_main) as advance:
            for origins, record in results:
                if as_text:
                    origins = [o if o.key is None else o._replace(key=str(o.key)) for o in origins]
                if origins:
                    is_empty = False
                    yield Result(origins, record)
                advance(len(origins))
        if is_empty:
            raise PreferError("there are no images in the archives")

    def embeddings(self) -> Iterator[tuple[list[Origin], ImageBatch]]:
        """Every step's embeddings, on the CPU."""

        def finish(_: Step, batch: ImageBatch) -> TensorRecord:
            return TensorRecord({"embeddings": batch.embeddings.cpu()}, {"errors": batch.errors})

        results = self.run("Embedding", finish, "embed")
        return ((o, ImageBatch(r.tensors["embeddings"], r.notes["errors"])) for o, r in results)
