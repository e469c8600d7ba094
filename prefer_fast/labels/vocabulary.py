"""A checked list of class names, with their ids."""

import logging
import reprlib
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prefer_fast import limits
from prefer_fast.errors import PreferError

log = logging.getLogger("prefer_fast")

_short = reprlib.Repr()
_short.maxstring = 60
quote = _short.repr


class _FixedList(list[str]):
    """Sorting a classifier's labels in place would rename its classes."""

    def _refuse(self, *arguments: object, **options: object) -> Any:
        raise PreferError("a vocabulary's names and ids cannot be changed; copy them with list()")

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _refuse

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return type(self), (list(self),)


@dataclass(frozen=True)
class Vocabulary:
    """Class names exactly as given. Without `ids`, a class's id is its 0-based position."""

    names: list[str]
    ids: list[str] | None = None

    def __post_init__(self) -> None:
        for field in ("names", "ids"):
            texts = getattr(self, field)
            if isinstance(texts, str):
                raise PreferError(f"{field} must be a list, not one string")
            object.__setattr__(self, field, None if texts is None else _FixedList(texts))
        if not self.names:
            raise PreferError("there are no labels")
        check_count(len(self.names))
        _check_texts(self.names, "label")
        if self.ids is None:
            return
        if len(self.ids) != len(self.names):
            raise PreferError(f"there are {len(self.ids):,} ids for {len(self.names):,} labels")
        _check_texts(self.ids, "id")
        if repeated := repeats(self.ids):
            raise PreferError(f"each class needs its own id; repeated: {quote_some(repeated)}")

    def __len__(self) -> int:
        return len(self.names)

    def to_json(self) -> dict[str, Any]:
        """The keyword arguments that make this vocabulary again."""
        return {"names": self.names, "ids": self.ids}

    def take(self, positions: list[int]) -> "Vocabulary":
        names, ids = self.names, self.ids
        return Vocabulary([names[at] for at in positions], ids and [ids[at] for at in positions])

    def joined(self, new: "Vocabulary") -> "Vocabulary":
        if self.ids and new.ids:
            return Vocabulary(self.names + new.names, self.ids + new.ids)
        if self.ids or new.ids:
            raise PreferError(
                "either the classifier and the new labels both have ids, or neither does"
            )
        return Vocabulary(self.names + new.names)


def check_count(labels: int) -> None:
    if labels > limits.MAX_LABELS:
        raise PreferError(f"there are too many labels; the limit is {limits.MAX_LABELS:,}")


def report_repeats(vocabulary: Vocabulary) -> None:
    """Log one warning if several classes share a name."""
    if repeated := repeats(vocabulary.names):
        log.warning(
            "repeated labels are kept as separate classes, told apart by %s: %s",
            "id" if vocabulary.ids else "id (their position, from 0)",
            quote_some(repeated),
        )


def repeats(texts: list[str]) -> list[str]:
    """The texts that occur more than once."""
    if len(set(texts)) == len(texts):
        return []
    return [text for text, count in Counter(texts).items() if count > 1]


def quote_some(texts: Collection[str], shown: int = 5) -> str:
    """The first few texts and a count of the rest, for a one-line message."""
    listed = ", ".join(map(quote, islice(texts, shown)))
    return f"{listed} and {len(texts) - shown:,} more" if len(texts) > shown else listed


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, which no file or tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _check_texts(texts: list[Any], what: str) -> None:
    longest = limits.MAX_LABEL_CHARACTERS
    # Millions of good labels pass at C speed; the loop is there to name a bad one.
    with suppress(TypeError):
        if (
            is_unicode("".join(texts))
            and all(map(str.strip, texts))
            and max(map(len, texts)) <= longest
        ):
            return
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            fault = f"must be text, not {type(text).__name__}"
        elif not text or text.isspace():
            fault = "is empty"
        elif len(text) > longest:
            fault = f"has {len(text):,} characters; the limit is {longest:,}"
        elif not (text.isascii() or is_unicode(text)):
            fault = "is not valid Unicode"
        else:
            continue
        raise PreferError(f"{what} number {number:,} ({quote(text)}) {fault}")
