"""From what a user calls a model to the name that leaves no choice open."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
from open_clip.transform import PreprocessCfg

from prefer_fast.errors import PreferError, first_line
from prefer_fast.runtime.files import PathLike, read_text

HUB, FOLDER = "hf-hub:", "local-dir:"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUICK = "-quickgelu"
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")


class Source(NamedTuple):
    """What `open_clip.create_model` needs."""

    model_name: str
    pretrained: str | None = None
    force_preprocess_cfg: dict[str, Any] | None = None


class _Settings(NamedTuple):
    """What weights were trained with, and a checkpoint file does not hold."""

    quick_gelu: bool
    preprocessing: dict[str, Any]

    @classmethod
    def of(cls, model: dict[str, Any], preprocessing: dict[str, Any]) -> "_Settings":
        usual = PreprocessCfg()
        values = {key: preprocessing.get(key) or getattr(usual, key) for key in _PREPROCESSING}
        return cls(bool(model.get("quick_gelu")), json.loads(json.dumps(values)))


def exact_name(model: PathLike) -> str:
    """`ARCHITECTURE/TAG`, `ARCHITECTURE/[TAG:]FILE`, `hf-hub:REPO` or `local-dir:FOLDER`."""
    name = os.fspath(model)
    if name.startswith(HUB):
        return name
    known = open_clip.list_models()
    if name.replace("/", "-") in known:  # OpenAI's own spelling, ViT-B/16
        name = name.replace("/", "-")
    architecture, slash, weights = name.partition("/")
    folder = Path(name.removeprefix(FOLDER)).expanduser()
    if isinstance(model, str) and architecture in known:
        is_tag = bool(open_clip.get_pretrained_cfg(architecture, weights))
        if is_tag or not slash or (weights and not folder.is_dir()):
            return _resolve(architecture, weights)[0]
    if name and folder.is_dir():
        return f"{FOLDER}{folder.resolve()}"
    close = difflib.get_close_matches(architecture, known, n=1)
    is_repository = isinstance(model, str) and _REPOSITORY.fullmatch(name)
    if is_repository and not Path(architecture).exists() and not (close and weights in _tags()):
        return HUB + name
    hint = f"did you mean {close[0]}?" if close else "give an open_clip name, or ORG/REPO"
    raise PreferError(f"unknown model {name!r}, and no folder of that name; {hint}")


def repository_of(name: str) -> str | None:
    """Where the hub has the weights behind an exact name."""
    if name.startswith((HUB, FOLDER)):
        return name.removeprefix(HUB) if name.startswith(HUB) else None
    architecture, _, tag = name.partition("/")
    return open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub", "").rstrip("/") or None


def _tags() -> set[str]:
    return {tag for _, tag in open_clip.list_pretrained()}


def source_of(name: str) -> Source:
    """From an exact name."""
    if name.startswith((HUB, FOLDER)):
        return Source(name)
    architecture, _, weights = name.partition("/")
    return _resolve(architecture, weights)[1]


def _resolve(architecture: str, weights: str) -> tuple[str, Source]:
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if not weights and tags:
        weights = "openai" if "openai" in tags else tags[0]
    tag, _, file = weights.partition(":")
    if not open_clip.get_pretrained_cfg(architecture, tag):
        tag, file = "", weights
    # Not resolved: open_clip tells a file's format by its suffix, which a cache's blob lacks.
    path = Path(file).expanduser().absolute()
    if (file or not tag) and not path.is_file():
        raise PreferError(
            f"no weights {weights!r} for {architecture}; after the slash give a checkpoint file "
            f"or one of: {', '.join(tags) or 'none published'}"
        )
    settings = _of_tag(architecture, tag) if tag else _of_file(architecture, tags, path)
    # open_clip only warns when weights meet the wrong activation.
    if settings.quick_gelu and architecture + _QUICK in open_clip.list_models():
        architecture += _QUICK
    if not file:
        return f"{architecture}/{tag}", Source(architecture, tag)
    name = f"{architecture}/{tag}:{path}" if tag else f"{architecture}/{path}"
    return name, Source(architecture, str(path), settings.preprocessing)


def _of_tag(architecture: str, tag: str) -> _Settings:
    published = open_clip.get_pretrained_cfg(architecture, tag)
    return _Settings.of(published, published)


def _of_file(architecture: str, tags: list[str], path: Path) -> _Settings:
    config_file = path.with_name("open_clip_config.json")
    if config_file.is_file():
        try:
            config = json.loads(read_text(config_file))
            return _Settings.of(config["model_cfg"], config.get("preprocess_cfg", {}))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PreferError(f"cannot read {config_file}: {first_line(error)}") from error
    published = [_of_tag(architecture, tag) for tag in tags] or [_Settings.of({}, {})]
    if any(settings != published[0] for settings in published):
        raise PreferError(
            f"{architecture}'s published weights differ in activation or preprocessing, and "
            f"{path.name} does not say which it follows; give {architecture}/TAG:FILE with the tag "
            f"that it was trained from ({', '.join(tags)}), or put its {config_file.name} beside it"
        )
    return published[0]
