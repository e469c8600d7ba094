"""Templates: sentences with a slot for the label."""

import os
import re
from collections.abc import Sequence
from importlib.resources import files

from prefer_fast.errors import PreferError
from prefer_fast.labels.cleaning import is_comment
from prefer_fast.labels.documents import load_json
from prefer_fast.limits import MAX_PROMPT_CHARACTERS, MAX_PROMPTS_PER_CLASS
from prefer_fast.runtime.files import PathLike, read_text

CLASS_TEMPLATE = "a photo of a {}"
DEFAULT_DOMAINS = 30

_JSON_START = re.compile(r"""\s*[\[{]\s*["']""")
_SLOT = re.compile(r"\{c?\}")


def template_bank() -> list[str]:
    """Every built-in template; a build uses the first `DEFAULT_DOMAINS`."""
    return (files(__package__) / "domains.txt").read_text(encoding="utf-8").splitlines()


def around_slots(template: str) -> list[str]:
    """The literal text on either side of each slot, so `name.join(...)` makes the prompt."""
    return _SLOT.split(template)


def fill_templates(names: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Every name in the first template, then every name in the next."""
    return [name.join(pieces) for pieces in map(around_slots, templates) for name in names]


def as_templates(templates: Sequence[str] | PathLike | None) -> list[str]:
    """Checked templates from a list, from a file of lines or JSON, or the built-in ones."""
    if templates is None:
        return template_bank()[:DEFAULT_DOMAINS]
    if isinstance(templates, str | os.PathLike):
        found = _read_templates(templates)
    else:
        found = {f"template {n}": template for n, template in enumerate(templates, 1)}
    if not 1 <= len(found) <= MAX_PROMPTS_PER_CLASS:
        raise PreferError(f"give 1 to {MAX_PROMPTS_PER_CLASS:,} templates; got {len(found):,}")
    return [check_template(template, place) for place, template in found.items()]


def check_template(template: object, place: str = "a template") -> str:
    if not isinstance(template, str) or not _SLOT.search(template):
        raise PreferError(f"{place} has no {{}} or {{c}} for the label: {template!r:.80}")
    if len(template) > MAX_PROMPT_CHARACTERS:
        raise PreferError(f"{place} is longer than {MAX_PROMPT_CHARACTERS:,} characters")
    return template


def _read_templates(path: PathLike) -> dict[str, object]:
    """Each template, under its place in the file."""
    text = read_text(path)
    if not _JSON_START.match(text):
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        return {f"{path}, line {n}": line for n, line in lines if line and not is_comment(line)}
    try:
        document = load_json(text)
        if isinstance(document, tuple) and len(document) == 1:
            document = document[0][1]  # one list, under its data set's name
        if not isinstance(document, list):
            raise PreferError("the JSON must be one list of templates")
    except PreferError as error:
        raise PreferError(f"{path}: {error}") from error
    return {f"{path}, entry {n}": template for n, template in enumerate(document, 1)}
