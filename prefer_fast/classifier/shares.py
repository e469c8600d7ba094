"""One rank's share of a classifier's classes, read without the rest of the file."""

from collections.abc import Callable
from typing import NamedTuple

from prefer_fast.classifier import file_format, state
from prefer_fast.classifier.file_blocks import read_blocks
from prefer_fast.classifier.state import Contents
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.tensor_file import checksum, content_hash, open_record
from prefer_kernels.threads import even_spans


class Share(NamedTuple):
    first: int  # the position of its first class
    vocabulary: Vocabulary  # of all classes
    digest: Callable[[], str]  # of the whole classifier


def own_classes(classes: int, world: World) -> range:
    if classes < world.size:
        raise PreferError(f"{classes} classes cannot be split across {world.size} ranks")
    return range(classes)[even_spans(classes, world.size)[world.rank]]


def take_share(whole: Contents, world: World) -> tuple[Contents, Share]:
    own = own_classes(len(whole.vocabulary), world)

    def digest() -> str:
        return checksum(file_format.to_record(whole).tensors, repr(whole.model))

    contents = whole if world.size == 1 else state.take(whole, list(own))
    return contents, Share(own.start, whole.vocabulary, digest)


def read_share(path: PathLike, world: World) -> tuple[Contents, Share]:
    if world.size == 1:
        return take_share(file_format.load(path), world)
    with open_record(path, file_format.FORMAT, "mmap") as (file, notes, _):
        if "blocks" in notes:
            with file_format.refusing_invalid(path):
                vocabulary = file_format.vocabulary_in(file.get_tensor("labels"))
            own = own_classes(len(vocabulary), world)
            with file_format.refusing_invalid(path):
                record, held = read_blocks(file, notes, own)
                for name in {"counts", "weights.scales"} & set(record.tensors):
                    record.tensors[name] = record.tensors[name][held]
                blocks = file_format.from_record(
                    record, vocabulary.take(range(held.start, held.stop))
                )
            contents = state.take(blocks, [position - held.start for position in own])
            return contents, Share(own.start, vocabulary, lambda: content_hash(notes["blocks"]))
    return take_share(file_format.load(path), world)
