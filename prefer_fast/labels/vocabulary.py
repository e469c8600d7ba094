"""A checked list of class names, with their ids, other wordings and ancestors."""

import logging
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from prefer_fast import limits
from prefer_fast.errors import PreferError

log = logging.getLogger("prefer_fast")

_short = reprlib.Repr()
_short.maxstring = 60
quote = _short.repr


class _FixedList(list[Any]):
    """Sorting a classifier's labels in place would rename its classes."""

    def _refuse(self, *arguments: object, **options: object) -> Any:
        raise PreferError("a vocabulary's names and ids cannot be changed; copy them with list()")

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _refuse

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return type(self), (list(self),)


PATH_MARK = " > "


class Ancestor(NamedTuple):
    name: str
    id: str | None = None


Lineage: TypeAlias = tuple[Ancestor, ...]  # from the top of the tree down to a class's parent

# What a class that lacks one of these has instead.
_BLANKS = {"prompts": None, "synonyms": (), "parents": ()}


@dataclass(frozen=True, init=False)
class Vocabulary:
    """Class names exactly as given. Every other list has an entry for each class, or is None.

    Args:
        names: What results show.
        ids: All different. Without them, a class's id is its 0-based position.
        prompts: The text that the model reads in place of the name, or None.
        synonyms: More names for the class.
        parents: Its ancestors from the top down, as `"Apparel > Shoes"` or as a list.
    """

    names: list[str]
    ids: list[str] | None
    prompts: list[str | None] | None
    synonyms: list[tuple[str, ...]] | None
    parents: list[Lineage] | None

    def __init__(
        self,
        names: Sequence[str],
        ids: Sequence[str] | None = None,
        prompts: Sequence[str | None] | None = None,
        synonyms: Sequence[Sequence[str]] | None = None,
        parents: Sequence[str | Sequence[str | Ancestor] | None] | None = None,
    ) -> None:
        if isinstance(parents, Mapping):  # from `to_json`
            lineages = list(map(as_lineage, parents["lineages"]))
            parents = list(map(dict(enumerate(lineages)).__getitem__, parents["of_class"]))
        given = {"names": names, "ids": ids, "prompts": prompts, "synonyms": synonyms}
        for field, values in (given | {"parents": parents}).items():
            if isinstance(values, str):
                raise PreferError(f"{field} must be a list, not one string")
            object.__setattr__(self, field, None if values is None else _FixedList(values))
        self._check()
        self._fill(
            prompts=self.prompts and [prompt or None for prompt in self.prompts],
            synonyms=self.synonyms and list(map(_as_synonyms, self.synonyms)),
            parents=self.parents and _as_lineages(self.parents),
        )

    @classmethod
    def unchecked(cls, **lists: list[Any] | None) -> "Vocabulary":
        """From lists that were drawn from checked ones."""
        vocabulary = object.__new__(cls)
        vocabulary._fill(**{field.name: lists.get(field.name) for field in fields(cls)})
        return vocabulary

    def _fill(self, **lists: Any) -> None:
        for field, values in lists.items():
            object.__setattr__(self, field, _FixedList(values) if values and any(values) else None)

    def _check(self) -> None:
        if not self.names:
            raise PreferError("there are no labels")
        check_count(len(self.names))
        _check_texts(self.names, "label")
        for field, values in vars(self).items():
            if values is not None and len(values) != len(self.names):
                raise PreferError(f"there are {len(values):,} {field} for {len(self):,} labels")
        if self.prompts:
            _check_texts([prompt or "-" for prompt in self.prompts], "prompt")
        if self.ids is not None:
            _check_texts(self.ids, "id")
            if repeated := repeats(self.ids):
                raise PreferError(f"each class needs its own id; repeated: {quote_some(repeated)}")

    def __len__(self) -> int:
        return len(self.names)

    def path(self, position: int) -> str:
        """A class's ancestors and its name, as in `Apparel > Shoes > Boots`."""
        lineage = self.parents[position] if self.parents else ()
        return PATH_MARK.join([*(ancestor.name for ancestor in lineage), self.names[position]])

    def paths(self) -> list[str]:
        """Every class's `path`."""
        return list(map(self.path, range(len(self)))) if self.parents else self.names

    def to_json(self) -> dict[str, Any]:
        """The keyword arguments that make this vocabulary again. Each lineage is written once."""
        lists: dict[str, Any] = {"ids": None}
        lists |= {field: values for field, values in vars(self).items() if values}
        if self.parents:
            numbers: dict[Lineage, int] = {}
            of_class = [numbers.setdefault(lineage, len(numbers)) for lineage in self.parents]
            lists["parents"] = {"lineages": list(numbers), "of_class": of_class}
        return lists

    def take(self, positions: Sequence[int]) -> "Vocabulary":
        """The classes at these positions, in this order."""
        lists = vars(self).items()
        return self.unchecked(
            **{n: values and [values[at] for at in positions] for n, values in lists}
        )

    def joined(self, new: "Vocabulary") -> "Vocabulary":
        """These classes, and then the `new` ones."""
        if bool(self.ids) != bool(new.ids):
            raise PreferError(
                "either the classifier and the new labels both have ids, or neither does"
            )
        optional: dict[str, Any] = {
            field: list(chain(*(getattr(v, field) or [blank] * len(v) for v in (self, new))))
            for field, blank in _BLANKS.items()
            if getattr(self, field) or getattr(new, field)
        }
        return Vocabulary(
            self.names + new.names, self.ids and self.ids + (new.ids or []), **optional
        )


def _as_synonyms(given: object) -> tuple[str, ...]:
    if not given:
        return ()
    if not isinstance(given, list | tuple):
        raise PreferError(f"each class's synonyms must be a list; got {quote(given)}")
    if len(given) > limits.MAX_SYNONYMS:
        raise PreferError(
            f"{quote(given[0])} is one of {len(given):,} synonyms of a class; the limit is "
            f"{limits.MAX_SYNONYMS}"
        )
    _check_texts(given, "synonym")
    return tuple(given)


def _as_lineages(parents: list[Any]) -> list[Lineage]:
    """Millions of classes have a few thousand lineages, each checked and held once."""
    keys = [id(parent) if isinstance(parent, list | tuple) else str(parent) for parent in parents]
    lineages = {key: as_lineage(one) for key, one in dict(zip(keys, parents, strict=True)).items()}
    return list(map(lineages.__getitem__, keys))


def as_lineage(given: object) -> Lineage:
    if isinstance(given, str):
        given = [step.strip() for step in given.split(">")] if given.strip() else []
    if given is None:
        return ()
    if not isinstance(given, list | tuple):
        raise PreferError(f"a parent must be text, or a list of ancestors; got {quote(given)}")
    check_depth(len(given) + 1, given[-1:])
    pairs = [step if isinstance(step, list | tuple) else (step, None) for step in given]
    if any(len(pair) != 2 for pair in pairs):
        raise PreferError(f"each ancestor must be a name; got {quote(given)}")
    if pairs:
        texts = [name for name, _ in pairs] + [id_ for _, id_ in pairs if id_ is not None]
        _check_texts(texts, f"in {quote(given)}, ancestor")
    return tuple(Ancestor(*pair) for pair in pairs)


def check_depth(depth: int, near: object) -> None:
    if depth > limits.MAX_TREE_DEPTH:
        raise PreferError(
            f"the tree passes the limit of {limits.MAX_TREE_DEPTH} levels at {quote(near)}"
        )


def check_count(labels: int) -> None:
    if labels > limits.MAX_LABELS:
        raise PreferError(f"there are too many labels; the limit is {limits.MAX_LABELS:,}")


def report_repeats(vocabulary: Vocabulary) -> None:
    """Log one warning if several classes share a name."""
    if repeats(vocabulary.names) and (repeated := repeats(vocabulary.paths())):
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


def _check_texts(texts: Sequence[Any], what: str) -> None:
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
