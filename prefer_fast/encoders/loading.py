"""From a model's exact name to an open_clip model with its real weights."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from torch.overrides import TorchFunctionMode

from prefer_fast.encoders.naming import FOLDER, HUB, source_of
from prefer_fast.errors import PreferError, first_line

_CONFIG = "open_clip_config.json"


class SkipRandomInit(TorchFunctionMode):
    """Drawing weights that the checkpoint then replaces is most of the time a load takes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_model(name: str) -> torch.nn.Module:
    """The model behind an exact name, on the CPU, in evaluation mode."""
    source = source_of(name)
    try:
        if location := _in_transformers_format(name):
            from prefer_fast.encoders.hugging_face import load_pretrained

            return load_pretrained(location)
        with SkipRandomInit():
            model = open_clip.create_model(**source._asdict(), require_pretrained=True)
    except Exception as error:  # open_clip and the hub raise many kinds
        raise PreferError(f"cannot load model {name}: {first_line(error)}") from error
    return model.eval().requires_grad_(False)


def _in_transformers_format(name: str) -> str | None:
    """The folder or repository, if it has transformers' files and not open_clip's."""
    if name.startswith(FOLDER):
        folder = Path(name.removeprefix(FOLDER))
        is_theirs = (folder / "config.json").is_file() and not (folder / _CONFIG).is_file()
        return str(folder) if is_theirs else None
    if not name.startswith(HUB):
        return None
    # Offline, or behind a mirror, a missing file cannot be told from a lost connection.
    for config in (_CONFIG, "config.json"):
        with suppress(EntryNotFoundError):
            hf_hub_download(repository := name.removeprefix(HUB), config)
            return None if config == _CONFIG else repository
    return None


def load_tokenizer(name: str) -> Any:
    """The tokenizer that belongs to an exact name."""
    source = source_of(name).model_name
    try:
        text = open_clip.get_model_config(source).get("text_cfg", {})
        repository = text.get("hf_tokenizer_name")
        if not repository or source.startswith(FOLDER):
            return open_clip.get_tokenizer(source)
        # Given a repository, transformers asks for a config.json that SigLIP's do not have, and
        # behind a mirror takes the 404 for an outage. Given a folder, it does not ask.
        folder = snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.model"])
        return open_clip.tokenizer.HFTokenizer(
            folder,
            context_length=text.get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH),
            tokenizer_mode=text.get("tokenizer_mode"),
            **{**text.get("tokenizer_kwargs", {}), "trust_remote_code": False},
        )
    except ImportError as error:
        raise PreferError(f"{name} needs another package: {first_line(error)}") from error
    except Exception as error:
        raise PreferError(f"cannot load the tokenizer of {name}: {first_line(error)}") from error


def standard_tokenizer(model: Any) -> Any:
    """CLIP's own tokenizer, for a caller's model whose vocabulary is the standard one."""
    tokenizer = open_clip.SimpleTokenizer(context_length=getattr(model, "context_length", None))
    if getattr(model, "vocab_size", None) != tokenizer.vocab_size:
        raise PreferError(
            "this model has a tokenizer of its own; pass Encoder(model, tokenizer=...) instead"
        )
    return tokenizer
