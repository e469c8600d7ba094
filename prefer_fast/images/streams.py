"""The images that a caller passes, taken one at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from PIL import Image

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.images.decode import (
    Encoded,
    ImageSource,
    Unreadable,
    is_pixel_array,
    load_image,
)
from prefer_fast.images.find import find_images, is_folder

Images: TypeAlias = "ImageSource | Iterable[ImageSource]"


class ImageStream(NamedTuple):
    sources: Iterator[ImageSource]  # each safe to decode later, on another thread
    total: int | None


def stream_images(images: Images) -> ImageStream:
    """From one image, folders, a [B, ...] batch, or any iterable, which is read lazily."""
    given: Any = images
    if is_pixel_array(given):
        given = list(given) if given.ndim == 4 else [given]
    elif _is_one(given):
        given = [given]
    total, is_lazy = (
        len(given) if isinstance(given, Sized) else None,
        not isinstance(given, Sequence),
    )

    def sources() -> Iterator[ImageSource]:
        rest = iter(given)
        for first in islice(rest, 1):
            items = _expand([first, *rest]) if is_folder(first) else chain([first], rest)
            yield from (detached(item, is_lazy) for item in items)

    if isinstance(given, Sequence) and given and is_folder(given[0]):
        given = _expand(given)
        total = len(given)
    return ImageStream(sources(), total)


def _expand(items: Sequence[Any]) -> Sequence[ImageSource]:
    """A folder among files is left to fail: expanding it would shift the results after it."""
    return find_images(items) if all(map(is_folder, items)) else items


def _is_one(images: object) -> bool:
    single = str | bytes | bytearray | memoryview | os.PathLike | Mapping
    return isinstance(images, single) or hasattr(images, "read") or not isinstance(images, Iterable)


def detached(source: Any, is_lazy: bool = False) -> ImageSource:
    """Once a generator moves on, it may close this file or draw the next frame in this buffer."""
    try:
        if isinstance(source, Mapping):
            return _from_record(source)
        if hasattr(source, "read"):
            name = getattr(source, "name", None)
            data = source.read(limits.MAX_MEMBER_BYTES + 1)
            return _encoded(data, name if isinstance(name, str) else None)
        if isinstance(source, bytes | bytearray | memoryview):
            return _encoded(source, None)
        if is_lazy and isinstance(source, Image.Image):
            return load_image(source)
    except PreferError as error:
        return Unreadable(str(error))
    except (OSError, ValueError) as error:
        return Unreadable(f"cannot read an open file, which must be binary: {error}")
    if is_lazy and is_pixel_array(source):
        return source.clone() if hasattr(source, "clone") else source.copy()
    return source


def _from_record(record: Mapping[str, object]) -> ImageSource:
    """Hugging Face's form of an image that it has not decoded."""
    data, path = record.get("bytes"), record.get("path")
    if data is None and isinstance(path, str | os.PathLike):
        return path
    if data is None:
        raise PreferError(f"an image's mapping needs bytes or a path; it has {list(record)!r:.80}")
    return _encoded(data, None if path is None else str(path))


def _encoded(data: object, name: str | None) -> Encoded:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise PreferError(f"an encoded image must be bytes, not {type(data).__name__}")
    limits.check_member_size(len(data))
    return Encoded(bytes(data), name)
