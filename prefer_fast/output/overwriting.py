"""What an output may not replace: this run's inputs, and costly files of another kind."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prefer_fast.errors import PreferError
from prefer_fast.runtime.files import PathLike

PLOT, CLASSIFIER, EMBEDDINGS = "a plot", "a classifier", "a file of embeddings"
PLOT_MARK = "Matplotlib"  # it writes this in a PNG itself, and we do in a JPEG
_MODEL = "part of a model, or another program's tensors"
_TORCH_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
_ZIP_OR_PICKLE = (b"PK", b"\x80")


def protect_inputs(
    output: Path | None, inputs: Iterable[PathLike | None], writes: str | None = None
) -> None:
    """Files are also known by their kind, since the inputs may only imply them.

    A classifier names its model, and `-o photos/*.jpg` takes the first photo out of the inputs.
    """
    if output is None or not output.is_file():
        return
    is_input = any(path and Path(path).exists() and output.samefile(path) for path in inputs)
    if (kind := "also an input" if is_input else _kind_of(output)) not in (None, writes):
        raise PreferError(f"{output} is {kind}; choose another name for the output")


def _kind_of(path: Path) -> str | None:
    from safetensors import SafetensorError, safe_open

    from prefer_fast.images import IMAGE_SUFFIXES
    from prefer_fast.images.archives import ARCHIVE_SUFFIXES

    with suppress(SafetensorError), safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        if "prefer_fast" in metadata:
            return CLASSIFIER
        return EMBEDDINGS if {"model", "notes"} <= set(metadata) else _MODEL
    suffixes = {path.suffix.lower(), path.resolve().suffix.lower()}
    if suffixes.intersection(IMAGE_SUFFIXES):
        return PLOT if _is_plot(path) else "a picture"
    if suffixes & {".npy", ".npz"}:
        return EMBEDDINGS
    if suffixes & {".parquet", ".pq"}:
        return _kind_of_table(path)
    if any(one.name.lower().endswith(ARCHIVE_SUFFIXES) for one in (path, path.resolve())):
        return "an archive"
    with path.open("rb") as stream:
        is_checkpoint = path.suffix in _TORCH_SUFFIXES and stream.read(2).startswith(_ZIP_OR_PICKLE)
    return _MODEL if is_checkpoint or path.name == "open_clip_config.json" else None


def _is_plot(path: Path) -> bool:
    from PIL import Image

    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        maker = image.info.get("Software") or image.info.get("comment")
        return PLOT_MARK in str(maker)
    return False


def _kind_of_table(path: Path) -> str | None:
    """`-o shards/*.parquet` must not cost a data set, but our own results can be replaced."""
    import pyarrow.parquet as pq

    try:
        schema = pq.read_schema(path)
    except (OSError, ValueError):
        return None
    if b"notes" in (schema.metadata or {}) and "embedding" in schema.names:
        return EMBEDDINGS
    return None if {"probabilities", "error"} <= set(schema.names) else "another program's table"
