"""The sizes past which input is refused. docs/inputs.md lists them."""

import os
from pathlib import Path

from prefer_fast.errors import PreferError

MAX_IMAGE_PIXELS = 250_000_000
MAX_MEMBER_BYTES = 250_000_000
MAX_PATH_LIST_BYTES = 4_000_000_000
MAX_ASPECT_RATIO = 1_000
MAX_LABEL_CHARACTERS = 1_000
MAX_LABELS = 20_000_000
MAX_LABEL_FILE_BYTES = 1_000_000_000
MAX_LABEL_COLUMNS = 1_000
MAX_TREE_DEPTH = 32
MAX_SYNONYMS = 100
MAX_PROMPT_CHARACTERS = 10_000
MAX_PROMPTS_PER_CLASS = 1_000
MAX_PROMPT_FILE_BYTES = 4_000_000_000
MAX_CONCURRENT_REQUESTS = 1_000
MAX_ANSWER_TOKENS = 1_000_000
MAX_CHANNELS = 8_192
MAX_CLASSIFIER_BYTES = 100_000_000_000


def check_file_size(path: str | os.PathLike[str], limit: int) -> None:
    """Refuse a file before it is read into memory. A missing one is left for its reader."""
    if os.path.isfile(path) and (size := Path(path).stat().st_size) > limit:  # noqa: PTH113
        raise PreferError(f"{path} has {size:,} bytes; the limit is {limit:,}")


def check_member_size(size: int) -> None:
    """For an encoded image that is held in memory, such as a shard's member."""
    if size > MAX_MEMBER_BYTES:
        raise PreferError(f"an encoded image is over the limit of {MAX_MEMBER_BYTES:,} bytes")
