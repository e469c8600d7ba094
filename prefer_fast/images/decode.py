"""Reading any picture as upright RGB."""

import io
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageFile

from prefer_fast import limits
from prefer_fast.errors import PreferError, first_line, raise_if_host_failed
from prefer_fast.images.colour import to_rgb, to_srgb

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Encoded:
    """An image file's bytes."""

    data: bytes
    name: str | None


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Keeps the place of an image that failed before it could be decoded."""

    cause: str


ImageSource: TypeAlias = (
    "str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | bytes | IO[bytes] "
    "| Mapping[str, Any] | Encoded | Unreadable"
)
Resize = Callable[[Image.Image], Image.Image]

_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
IMAGE_SUFFIXES = (
    *(s for suffixes in _FORMATS.values() for s in suffixes),
    ".heic",
    ".heif",
    ".hif",
)

# ImageOps.exif_transpose also rewrites the metadata, which fails on many cameras' files.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_CHANNEL_COUNTS = (1, 3, 4)

# A caller's PIL image decodes on first use, and may be in the list twice. Each has one of these.
_LOCKS = [threading.Lock() for _ in range(61)]


def load_image(
    source: ImageSource, resize: Resize | None = None, least_side: int | None = None
) -> Image.Image:
    """An upright sRGB picture on white. Colours are converted last, when `resize` has run.

    A big JPEG is decoded at a reduced size, of no less than `least_side` a side.
    """
    if isinstance(source, Unreadable):
        raise PreferError(source.cause)
    try:
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                picture, profile = _decode(_open(file), least_side)
        elif isinstance(source, Encoded):
            picture, profile = _decode(_open(io.BytesIO(source.data)), least_side)
        elif isinstance(source, Image.Image):
            with _LOCKS[id(source) % len(_LOCKS)]:
                picture, profile = _decode(source, None)
                picture = picture.copy() if picture is source else picture
        else:
            picture, profile = _decode(_from_array(source), None)
    except Exception as error:  # decoders raise almost every type on a damaged file
        raise_if_host_failed(error)
        cause = getattr(error, "strerror", None) or first_line(error)
        raise PreferError(f"cannot read {name_of(source) or 'an image'}: {cause}") from error
    picture = to_srgb(resize(picture) if resize else picture, profile)
    if isinstance(picture, ImageFile.ImageFile):  # it may look at its file, or its info, again
        picture = picture.copy()
    picture.info = {}  # or loading the result again would turn it, and convert it, again
    return picture


def name_of(source: ImageSource) -> str | None:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, Encoded) else None


def is_pixel_array(source: Any) -> bool:
    """True for a tensor or an array of numbers; an array of paths is just a list."""
    return hasattr(source, "ndim") and getattr(source.dtype, "kind", "u") not in "OSTU"


def _open(file: IO[bytes]) -> Image.Image:
    """Like Image.open, whose own pixel limit is a global and refuses a 200-megapixel photo."""
    prefix = file.read(16)
    if not prefix:
        raise PreferError("the file is empty")
    Image.init()
    cause = "it is not an image in a supported format"
    for name in _FORMATS:
        reader, accepts = Image.OPEN[name]
        if accepts and accepts(prefix) is True:
            file.seek(0)
            with suppress(SyntaxError):  # Pillow's way to say "not mine after all"
                return reader(file, "")
            cause = f"its {name} header is damaged"

    # Used directly: registering the plugin would change what the host's Image.open accepts.
    import pi_heif

    if not pi_heif.is_supported(prefix):
        raise PreferError(cause)
    file.seek(0)
    return pi_heif.HeifImageFile(file)


def _from_array(source: Any) -> Image.Image:
    if not is_pixel_array(source):
        kind = type(source).__name__
        raise PreferError(f"expected a path, a PIL image, an array or bytes, not {kind}")
    if not str(source.dtype).endswith("uint8"):
        raise PreferError(f"pixels must be uint8, from 0 to 255, not {source.dtype}")
    is_tensor = hasattr(source, "cpu")
    pixels = np.asarray(source.cpu() if is_tensor else source)
    if pixels.ndim == 3:
        first, last = (pixels.shape[at] in _CHANNEL_COUNTS for at in (0, 2))
        if first and (is_tensor or not last):  # where both fit, each library's own habit decides
            pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS):
        raise PreferError(
            "expected [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, "
            f"not {list(source.shape)}"
        )
    _check_size(pixels.shape[1], pixels.shape[0])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise PreferError("it has no pixels")
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise PreferError(f"{width}×{height} is over {limits.MAX_IMAGE_PIXELS:,} pixels, the limit")
    # Scaling a sliver's short side up to the encoder's size would take gigabytes.
    if max(width, height) > limits.MAX_ASPECT_RATIO * min(width, height):
        raise PreferError(
            f"{width}×{height} is thinner than the limit, {limits.MAX_ASPECT_RATIO}:1"
        )


def _decode(image: Image.Image, least_side: int | None) -> tuple[Image.Image, bytes | None]:
    """Upright RGB, and the file's colour profile."""
    _check_size(*image.size)
    if least_side and image.format in ("JPEG", "MPO"):
        image.draft(None, (least_side, least_side))
    image.load()
    turn = None
    with suppress(Exception):  # damaged metadata does not spoil the picture
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    picture = to_rgb(image)
    return picture if turn is None else picture.transpose(turn), image.info.get("icc_profile")
