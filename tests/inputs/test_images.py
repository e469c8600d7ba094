import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from prefer_fast import PreferError
from prefer_fast.images import find_images, load_image, stream_images

# Four flat quarters, so that lossy formats stay close and any turn or flip shows.
QUARTERS = [[(220, 40, 40), (40, 180, 40)], [(40, 40, 200), (255, 255, 255)]]
PIXELS = np.array(QUARTERS, np.uint8).repeat(32, axis=0).repeat(48, axis=1)
PICTURE = Image.fromarray(PIXELS)
GREY = PICTURE.convert("L")
SUFFIXES = ["jpg", "png", "webp", "bmp", "tiff", "gif", "avif", "heic", "jp2", "ppm"]


def assert_shows(loaded, expected=PICTURE, tolerance=0):
    assert (loaded.mode, loaded.size) == ("RGB", expected.size)
    difference = np.asarray(loaded, float) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() <= tolerance


@pytest.fixture
def save(tmp_path):
    def write(image, suffix, **options):
        path = tmp_path / f"picture.{suffix}"
        if suffix == "heic":
            pillow_heif.from_pillow(image).save(path, **options)
        else:
            image.save(path, **options)
        return path

    return write


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_formats_are_told_by_content(save, suffix):
    path = save(PICTURE, suffix)
    assert_shows(load_image(path.rename(path.with_suffix(".JPG"))), tolerance=4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
def test_orientation_is_applied_once(save, suffix, orientation):
    tagged = PICTURE.copy()
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    loaded = load_image(save(PICTURE, suffix, exif=tagged.getexif().tobytes()))
    assert_shows(loaded, ImageOps.exif_transpose(tagged), tolerance=4)
    assert_shows(load_image(loaded), loaded)


def test_damaged_metadata_is_passed_over(save):
    assert_shows(load_image(save(PICTURE, "png", exif=b"Exif\0\0nonsense")))


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "gif", "avif", "heic"])
def test_transparency_is_laid_on_white(save, suffix):
    pixels = np.array(PICTURE.convert("RGBA"))
    pixels[32:, 48:] = 0
    assert_shows(load_image(save(Image.fromarray(pixels), suffix)), tolerance=4)


def test_other_kinds_of_transparency(save):
    white, black = Image.new("L", (8, 8), 255), Image.new("L", (8, 8))
    assert_shows(load_image(save(black.convert("RGB"), "png", transparency=(0, 0, 0))), white)
    assert_shows(load_image(save(black.convert("I;16"), "png", transparency=0)), white)
    assert_shows(load_image(Image.new("LA", (8, 8), (0, 128))), Image.new("L", (8, 8), 127))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", "png"), ("L", "png"), ("1", "bmp"), ("CMYK", "jpg"), ("LAB", "tiff")]
)
def test_colour_modes(save, mode, suffix):
    converted = PICTURE.convert(mode)
    assert_shows(load_image(save(converted, suffix)), converted, tolerance=2)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        ("<u2", 65535, "png"),
        (">u2", 65535, "tiff"),
        ("<u2", 65535, "pgm"),
        ("i4", 255, "tiff"),
        ("i4", 70_000, "tiff"),
        ("f4", 1, "tiff"),
        ("f4", 255, "tiff"),
    ],
)
def test_deep_samples_are_scaled_not_clipped(save, dtype, white, suffix):
    deep = Image.fromarray((np.asarray(GREY) / 255 * white).astype(dtype))
    assert_shows(load_image(save(deep, suffix)), GREY, tolerance=0.5)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"), [("<u2", 65535, "png"), ("<u2", 65535, "pgm"), ("f4", 1, "tiff")]
)
@pytest.mark.parametrize("one_pixel", [0.06, 1, 1.05, 300])
def test_exposure_does_not_jump_with_one_pixel(save, dtype, white, suffix, one_pixel):
    levels = np.full((64, 64), 0.06)
    levels[0, 0] = one_pixel if dtype == "f4" else min(one_pixel, 1)
    loaded = load_image(save(Image.fromarray((levels * white).astype(dtype)), suffix))
    assert loaded.getpixel((9, 9)) == (15, 15, 15)


def red_and_blue_swapped():
    """sRGB's profile, but with those two primaries in each other's place."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
def test_a_colour_profile_is_applied_once_after_the_resize(save, suffix):
    stored = Image.fromarray(PIXELS[..., ::-1])
    path = save(stored, suffix, icc_profile=red_and_blue_swapped())
    loaded = load_image(path, lambda picture: picture.reduce(2))
    assert_shows(loaded, PICTURE.reduce(2), tolerance=4)
    assert_shows(load_image(loaded), loaded)


def test_a_damaged_or_unfitting_profile_is_passed_over(save):
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    for profile in (b"nonsense", lab):
        assert_shows(load_image(save(PICTURE, "png", icc_profile=profile)))


@pytest.mark.filterwarnings("ignore:.*(Corrupt EXIF|Truncated File)")
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_a_truncated_file_is_refused(save, suffix, share):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    path = save(Image.fromarray(noise), suffix)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(PreferError, match=rf"cannot read .*picture\.{suffix}: \w"):
        load_image(path)


def png_claiming(width, height):
    encoded = io.BytesIO()
    PICTURE.save(encoded, "PNG")
    real = encoded.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + real[24:29]
    return real[:12] + header + struct.pack(">I", zlib.crc32(header)) + real[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image"),
        pytest.param(png_claiming(60_000, 60_000), "over 250,000,000 pixels", id="huge"),
        pytest.param(png_claiming(1, 60_000), "thinner than the limit", id="sliver"),
    ],
)
def test_unreadable_files(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "x.png").write_bytes(content)
    with pytest.raises(PreferError, match=cause):
        load_image(tmp_path / "x.png")


def test_pillows_globals_are_neither_used_nor_changed(save, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert_shows(load_image(save(PICTURE, "png")))
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(("least_side", "size"), [(16, (24, 16)), (17, (48, 32)), (33, (96, 64))])
def test_a_large_jpeg_keeps_the_side_asked_for(save, least_side, size):
    assert load_image(save(PICTURE, "jpg"), least_side=least_side).size == size


def test_a_callers_image_is_not_changed_and_can_be_shared_by_threads(save):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    large = PICTURE.resize((960, 640), Image.Resampling.NEAREST)
    with Image.open(save(large, "jpg", exif=exif)) as opened, ThreadPoolExecutor(4) as pool:
        for loaded in pool.map(lambda image: load_image(image, least_side=16), [opened] * 4):
            assert_shows(loaded, large.rotate(180), tolerance=2)
        assert_shows(opened, large, tolerance=2)
        assert opened.getexif()[ExifTags.Base.Orientation] == 3


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_arrays_and_tensors(convert):
    grey = np.array(GREY)
    for pixels in PIXELS, PIXELS.transpose(2, 0, 1), np.array(PICTURE.convert("RGBA")):
        assert_shows(load_image(convert(pixels)))
    for pixels in grey, grey[None], grey[..., None]:
        assert_shows(load_image(convert(pixels)), GREY)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PIXELS / 255, "uint8.*not float64"),
        (torch.zeros(3, 8, 8), "uint8.*not torch.float32"),
        (np.zeros((5, 8, 8), np.uint8), r"not \[5, 8, 8\]"),
        (np.zeros((0, 8), np.uint8), "no pixels"),
        (None, "not NoneType"),
    ],
)
def test_bad_sources(source, cause):
    with pytest.raises(PreferError, match=cause):
        load_image(source)


def test_finding(tmp_path):
    images = ["a/deep/é 1.HEIC", "a/z.png", "b.JPG", "c.jpg/d.webp"]
    stray = [".DS_Store", "._b.JPG", ".cache/x.png", "__MACOSX/x.png", "notes.txt"]
    for name in reversed(images + stray):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "linked").symlink_to("c.jpg")
    os.mkfifo(tmp_path / "pipe.png")
    expected = ["notes.txt", *images, "gone.png", "linked/d.webp"]
    assert find_images([tmp_path / "notes.txt", tmp_path]) == [tmp_path / name for name in expected]


def test_finding_nothing(tmp_path):
    with pytest.raises(PreferError, match="no images in"):
        find_images([tmp_path])
    with pytest.raises(PreferError, match="missing: No such file"):
        find_images([tmp_path / "missing"])


def test_lists_of_sources(save, tmp_path):
    path = save(PICTURE, "png")
    for one in path, str(path), tmp_path, [tmp_path], PICTURE, PIXELS, np.array([str(path)]):
        (source,) = list(stream_images(one).sources)
        assert_shows(load_image(source))
    batch = np.stack([PIXELS] * 3)
    for three in batch, torch.from_numpy(batch), iter([path, PICTURE, PIXELS]):
        assert [load_image(source).size for source in list(stream_images(three).sources)] == [
            PICTURE.size
        ] * 3
    assert list(stream_images([path, tmp_path]).sources) == [path, tmp_path]
    assert list(stream_images([]).sources) == []


def test_a_link_to_a_pipe_is_passed_over_and_a_broken_link_is_not(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "link.png").symlink_to("pipe.png")
    (tmp_path / "broken.png").symlink_to("nothing")
    assert find_images(tmp_path) == [tmp_path / "broken.png"]
