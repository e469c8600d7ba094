"""Finished steps of a long job, kept on disk so that a killed run need not repeat them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.files import DRAFT_FOLDERS, PathLike, check_writable, is_stream, lock
from prefer_fast.runtime.prefetch import paired
from prefer_fast.runtime.tensor_file import (
    Format,
    TensorRecord,
    content_hash,
    read_record,
    write_record,
)

Step = TypeVar("Step")

_FORMAT = Format("prefer-fast checkpoint", 1, limits.MAX_CLASSIFIER_BYTES)


def replay(
    steps: Iterable[Step],
    compute: Callable[[Iterable[Step]], Iterator[TensorRecord]],
    inputs: Callable[[Step], object],
    folder: PathLike | None,
) -> Iterator[TensorRecord]:
    """Each step's result: from `folder` if it is there, and else computed and then stored.

    A result is filed under a hash of `inputs(step)`, which must hold all that it depends on.
    So a job that has changed reuses what still holds and nothing else.
    """
    if folder is None:
        yield from compute(steps)
        return
    Path(folder).mkdir(parents=True, exist_ok=True)

    def compute_lazily(located: Iterator[tuple[Step, Path]]) -> Iterator[TensorRecord]:
        return compute(step for step, _ in located)

    located = ((step, Path(folder, f"{content_hash(inputs(step))}.step")) for step in steps)
    # Reading ahead stops at a stored step, so a long run of them is never held.
    for are_stored, run in groupby(located, lambda pair: pair[1].exists()):
        if are_stored:
            for step, path in run:
                yield _stored(path) or _store(path, next(compute([step])))
        else:
            for (_, path), record in paired(compute_lazily, run):
                yield _store(path, record)


def _store(path: Path, record: TensorRecord) -> TensorRecord:
    write_record(path, _FORMAT, record)
    return record


def _stored(path: Path) -> TensorRecord | None:
    """None for a step that is damaged, or gone."""
    with suppress(PreferError):
        return read_record(path, _FORMAT)
    return None


@contextmanager
def resume_folder(output: PathLike | None, world: World) -> Iterator[Path | None]:
    """`OUTPUT.resume`, for steps and drafts. It is emptied once the output is safely written."""
    if output is not None:
        check_writable(output)
    if output is None or is_stream(output):
        yield None
        return
    target = Path(output).resolve()
    folder = target.with_name(f"{target.name}.resume")
    folder.mkdir(exist_ok=True)
    with ExitStack() as held:
        held.callback(DRAFT_FOLDERS.reset, DRAFT_FOLDERS.set({target: folder}))
        if not world.is_main:
            yield folder
            world.gather(None)  # rank 0 clears the steps only when every rank is done with them
            return
        if sys.platform != "win32":  # Windows cannot open a folder
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            lock(descriptor, output)
        try:
            yield folder
            world.gather(None)
            for pattern in ("*.step", ".*.draft*", ".tmp*"):
                for path in list(folder.glob(pattern)):
                    path.unlink(missing_ok=True)
        finally:
            with suppress(OSError):  # it holds steps to resume from, or files that are not ours
                folder.rmdir()
