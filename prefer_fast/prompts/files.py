"""Per-class prompt files: our JSON Lines, and CuPL-style JSON of class to sentences."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary, quote_some
from prefer_fast.labels.documents import load_json
from prefer_fast.labels.lookup import ClassLookup
from prefer_fast.labels.vocabulary import is_unicode, quote
from prefer_fast.runtime.files import PathLike, read_text

FORMAT = "prefer-fast-prompts"
VERSION = 1

_OUR_KEY = re.compile(r'"(format|label)"\s*:\s*"')


@dataclass
class PromptFile:
    """`header` is the line that `generate_prompts` starts a file with, or empty."""

    header: dict[str, Any] = field(default_factory=dict)
    sentences: dict[str, list[str]] = field(default_factory=dict)


def read_prompts(path: PathLike) -> dict[str, list[str]]:
    """Each label's sentences. Blank ones are dropped, and a label given twice gets both lists."""
    limits.check_file_size(path, limits.MAX_PROMPT_FILE_BYTES)
    sentences = parse_prompts(read_text(path), path).sentences
    if not any(sentences.values()):
        raise PreferError(f"{path}: there are no prompts")
    return sentences


def parse_prompts(text: str, path: PathLike) -> PromptFile:
    """The text of the file at `path`, which only names it in errors."""
    parsed = PromptFile()
    try:
        for label, sentences in _entries(text, parsed.header):
            parsed.sentences.setdefault(label.strip(), []).extend(_checked(label, sentences))
    except PreferError as error:
        raise PreferError(f"{path}: {error}") from error
    return parsed


def sentences_for(
    vocabulary: Vocabulary, prompts: Mapping[str, Sequence[str]] | PathLike
) -> list[list[str]]:
    """Each class's sentences in label order, found by its id, its name or its cleaned name."""
    source = "the prompts"
    if isinstance(prompts, str | os.PathLike):
        source, prompts = str(prompts), read_prompts(prompts)
    if not isinstance(prompts, Mapping):
        raise PreferError(
            f"prompts must map each label to its sentences, not be a {type(prompts).__name__}"
        )
    by_key = {str(key): sentences for key, sentences in prompts.items()}
    found = [[] if key is None else _checked(key, by_key[key]) for key in _keys(vocabulary, by_key)]
    named = zip(vocabulary.names, found, strict=True)
    if missing := [name for name, sentences in named if not sentences]:
        raise PreferError(f"no sentences in {source} for {quote_some(missing)}")
    return found


def _keys(vocabulary: Vocabulary, prompts: Mapping[str, object]) -> list[str | None]:
    """The key of each class's entry in `prompts`."""
    lookup = ClassLookup(vocabulary, prompts)
    keys: list[str | None] = [None] * len(vocabulary)
    for key in sorted(prompts, key=lookup.by_id.__contains__):  # ids last, so that they win
        for position in lookup.exact(key):
            keys[position] = key
    missing = {position for position, key in enumerate(keys) if key is None}
    for key in prompts if missing else ():
        for position in missing.intersection(lookup.loose(key)):
            if (other := keys[position]) is not None:
                name = quote(vocabulary.names[position])
                raise PreferError(f"the label {name} matches each of {quote_some([other, key])}")
            keys[position] = key
    return keys


def _entries(text: str, header: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Pairs of a label and its sentences. Fills in `header` if the file has one."""
    first_line = text.lstrip().partition("\n")[0].rstrip()
    if not first_line:
        return
    # Both formats start with a brace; in ours, the first line is a whole record.
    if not (first_line.endswith("}") and _OUR_KEY.search(first_line)):
        document = load_json(text)
        if not isinstance(document, tuple):
            raise PreferError("expected a JSON object that maps each label to its sentences")
        yield from document
        return
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        pairs = load_json(line, number)
        record = dict(pairs) if isinstance(pairs, tuple) else {}
        if record.get("format") == FORMAT:
            if (version := record.get("version")) != VERSION:
                raise PreferError(
                    f"its format version is {quote(version)}, not {VERSION}; "
                    "it may come from a newer prefer-fast"
                )
            header.update(record)
        elif isinstance(record.get("label"), str) and "prompts" in record:
            yield record["label"], record["prompts"]
        else:
            raise PreferError(f'line {number} needs a "label" and its "prompts"')


def _checked(label: str, sentences: Any) -> list[str]:
    if isinstance(sentences, str):
        sentences = [sentences]
    fault = None
    if not isinstance(sentences, Collection) or isinstance(sentences, Mapping):
        fault = "must be a list of sentences"
    elif len(sentences) > limits.MAX_PROMPTS_PER_CLASS:
        fault = f"number {len(sentences):,}; the limit is {limits.MAX_PROMPTS_PER_CLASS:,}"
    elif not all(isinstance(sentence, str) and is_unicode(sentence) for sentence in sentences):
        fault = "must be a list of sentences"
    elif any(len(sentence) > limits.MAX_PROMPT_CHARACTERS for sentence in sentences):
        fault = f"include one over the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters"
    if fault:
        raise PreferError(f"the prompts for {quote(label)} {fault}")
    return [text for sentence in sentences if (text := sentence.strip())]
