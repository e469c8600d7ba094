"""Reading any picture as upright RGB."""

import errno
import io
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from prefer_fast import limits
from prefer_fast.errors import PreferError, first_line

ImageSource = Any  # a path, a PIL image, or a uint8 array or tensor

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
_HOST_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_CHANNEL_COUNTS = (1, 3, 4)

# A caller's PIL image decodes on first use, and may be in the list twice. Each has one of these.
_LOCKS = [threading.Lock() for _ in range(61)]


def load_image(source: ImageSource, *, at_least: int | None = None) -> Image.Image:
    """An upright RGB picture on white. A big JPEG may shrink, down to twice `at_least` a side."""
    is_path = isinstance(source, str | os.PathLike)
    try:
        if is_path:
            with Path(source).open("rb") as file:
                return _decode(_open(file), at_least)
        if isinstance(source, Image.Image):
            with _LOCKS[id(source) % len(_LOCKS)]:
                picture = _decode(source, None)
                return picture.copy() if picture is source else picture
        return _decode(_from_array(source), None)
    except Exception as error:  # decoders raise almost every type on a damaged file
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _HOST_EXHAUSTED:
            raise  # no fault of the picture's, so it must not be stored as its result
        cause = getattr(error, "strerror", None) or first_line(error)
        raise PreferError(f"cannot read {source if is_path else 'an image'}: {cause}") from error


def is_pixel_array(source: ImageSource) -> bool:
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
    import pillow_heif

    if not pillow_heif.is_supported(prefix):
        raise PreferError(cause)
    file.seek(0)
    return pillow_heif.HeifImageFile(file)


def _from_array(source: ImageSource) -> Image.Image:
    if not is_pixel_array(source):
        raise PreferError(f"expected a path, a PIL image or an array, not {type(source).__name__}")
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


def _decode(image: Image.Image, at_least: int | None) -> Image.Image:
    _check_size(*image.size)
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft(None, (2 * at_least, 2 * at_least))
    image.load()
    turn = None
    with suppress(Exception):  # damaged metadata does not spoil the picture
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    picture = _to_rgb(image)
    if turn is not None:
        picture = picture.transpose(turn)
    if picture is not image:
        picture.info = {}  # or loading the result again would turn it again
    return picture


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # Pillow's plain formula serves for a bad profile
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255. Files do not say what white is: take the first usual range."""
    samples = np.asarray(image)
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, brightest = min(float(levels.min()), 0), float(levels.max())
    usual = (1, 255, 65535) if image.mode == "F" else (255, 4095, 65535)
    white = next((top for top in usual if brightest <= top * 1.01), brightest)
    levels -= black
    levels *= 255 / (white - black)
    if "transparency" in image.info:
        levels[samples == image.info["transparency"]] = 255
    return Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))
