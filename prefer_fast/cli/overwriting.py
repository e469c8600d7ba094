"""What an output may not replace: this run's inputs, pictures and models."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prefer_fast.errors import PreferError

_TORCH_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
_ZIP_OR_PICKLE = (b"PK", b"\x80")


def protect_inputs(
    output: Path | None, inputs: Iterable[str | Path | None], writes_picture: bool = False
) -> None:
    """Pictures and models are known by what they are, since an input may only imply them.

    A classifier names its model, and `-o photos/*.jpg` takes the first photo out of the inputs.
    """
    if output is None or not output.is_file():
        return
    from prefer_fast.images import IMAGE_SUFFIXES

    if any(path and Path(path).exists() and output.samefile(path) for path in inputs):
        what = "also an input"
    elif not writes_picture and any(
        path.suffix.lower() in IMAGE_SUFFIXES for path in (output, output.resolve())
    ):
        what = "a picture"
    elif _is_part_of_a_model(output):
        what = "part of a model, or another program's tensors"
    else:
        return
    raise PreferError(f"{output} is {what}; choose another name for the output")


def _is_part_of_a_model(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError), safe_open(path, "numpy") as file:
        return not {"prefer_fast", "notes"} & set(file.metadata() or {})
    with path.open("rb") as stream:
        is_checkpoint = stream.read(2).startswith(_ZIP_OR_PICKLE) and path.suffix in _TORCH_SUFFIXES
    return is_checkpoint or path.name == "open_clip_config.json"
