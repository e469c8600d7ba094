"""From any of Pillow's modes, depths and colour profiles to 8-bit sRGB."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

_PERCENTILE_SAMPLES = 1 << 18


def to_rgb(image: Image.Image) -> Image.Image:
    """Opaque RGB, on white. An RGB colour profile is left to `to_srgb`."""
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.mode == "CMYK":
        image = to_srgb(image, image.info.get("icc_profile"))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """The image itself where the profile is missing, damaged, sRGB or for another mode."""
    transform = _transform(profile, image.mode) if isinstance(profile, bytes) else None
    return image if transform is None else transform.apply(image)


@lru_cache(8)
def _transform(profile: bytes, mode: str) -> Any:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255."""
    samples = np.asarray(image)
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, white = _black_and_white(image, levels.ravel())
    levels -= black
    levels *= 255 / (white - black)
    if "transparency" in image.info:
        levels[samples == image.info["transparency"]] = 255
    return Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))


def _black_and_white(image: Image.Image, levels: np.ndarray) -> tuple[float, float]:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        (bits, *_) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])
        return 0, 2**bits - 1
    # The other types state no range. The usual one is widened smoothly to hold nearly every pixel.
    sample = levels[:: 1 + len(levels) // _PERCENTILE_SAMPLES]
    darkest, brightest = np.percentile(sample, [0.1, 99.9]).tolist()
    return min(darkest, 0), max(brightest, 1 if image.mode == "F" else 255)
