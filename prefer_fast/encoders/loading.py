"""From a model's name to an open_clip model with its real weights."""

import difflib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import snapshot_download
from torch.overrides import TorchFunctionMode

from prefer_fast.errors import PreferError, first_line
from prefer_fast.runtime.files import PathLike

_HUB, _FOLDER = "hf-hub:", "local-dir:"


def exact_name(model: PathLike) -> str:
    """The name that leaves no choice open: `ARCHITECTURE/WEIGHTS`, `hf-hub:` or `local-dir:`."""
    name = os.fspath(model)
    if name.startswith(_HUB):
        return name
    known = open_clip.list_models()
    if name.replace("/", "-") in known:  # OpenAI's own spelling, ViT-B/16
        name = name.replace("/", "-")
    architecture, _, weights = name.partition("/")
    if isinstance(model, str) and architecture in known:
        return _with_weights(architecture, weights)
    folder = Path(name.removeprefix(_FOLDER)).expanduser()
    if name and folder.is_dir():
        return f"{_FOLDER}{folder.resolve()}"
    close = difflib.get_close_matches(architecture, known, n=1)
    hint = f"did you mean {close[0]}?" if close else "give an open_clip name or hf-hub:REPO"
    raise PreferError(f"unknown model {name!r}, and no folder of that name; {hint}")


def _with_weights(architecture: str, weights: str) -> str:
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if not weights and tags:
        weights = "openai" if "openai" in tags else tags[0]
    if config := open_clip.get_pretrained_cfg(architecture, weights):
        # open_clip only warns when weights meet the wrong activation.
        if config.get("quick_gelu") and not architecture.endswith("-quickgelu"):
            architecture += "-quickgelu"
        return f"{architecture}/{weights}"
    if Path(weights).is_file():
        return f"{architecture}/{Path(weights).resolve()}"
    raise PreferError(
        f"no weights {weights!r} for {architecture}; "
        f"after the slash give a checkpoint file or one of: {', '.join(tags) or 'none published'}"
    )


def _split(name: str) -> tuple[str, str | None]:
    if name.startswith((_HUB, _FOLDER)):
        return name, None
    architecture, _, weights = name.partition("/")
    return architecture, weights


class _SkipRandomInit(TorchFunctionMode):
    """Drawing weights that the checkpoint then replaces is most of the time a load takes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_model(name: str) -> torch.nn.Module:
    """The model behind an exact name, on the CPU, in evaluation mode."""
    try:
        with _SkipRandomInit():
            model = open_clip.create_model(*_split(name), require_pretrained=True)
    except Exception as error:  # open_clip and the hub raise many kinds
        raise PreferError(f"cannot load model {name}: {first_line(error)}") from error
    return model.eval().requires_grad_(False)


def load_tokenizer(name: str) -> Any:
    """The tokenizer that belongs to an exact name."""
    source = _split(name)[0]
    try:
        text = open_clip.get_model_config(source).get("text_cfg", {})
        repository = text.get("hf_tokenizer_name")
        if not repository or source.startswith(_FOLDER):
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
