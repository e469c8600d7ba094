"""Which classes a key means. Editing, prompt files and evaluation all ask here."""

from collections.abc import Collection, Iterable
from functools import cached_property

from prefer_fast.errors import PreferError
from prefer_fast.labels.cleaning import plain_name
from prefer_fast.labels.vocabulary import PATH_MARK, Vocabulary, quote, quote_some


class ClassLookup:
    """Finds positions for `keys`, each of them an id, a name, a path, or a synonym.

    It sees all the keys first, because a whole list can settle what one key leaves open.
    """

    def __init__(self, vocabulary: Vocabulary, keys: Collection[str]) -> None:
        self.vocabulary, self.names = vocabulary, vocabulary.names
        self.by_name = _positions_by(vocabulary.names)
        self.by_id = {id_: at for at, id_ in enumerate(vocabulary.ids or [])}
        keys = set(keys)
        if vocabulary.parents and any(PATH_MARK in key for key in keys):
            self.by_name |= _positions_by(vocabulary.paths())
        every_name = keys >= self.by_name.keys()
        every_id = bool(self.by_id) and keys >= self.by_id.keys()
        if every_name and not every_id:
            self.by_id = {id_: at for id_, at in self.by_id.items() if id_ not in self.by_name}
        elif every_id and not every_name:
            self.by_name = {name: at for name, at in self.by_name.items() if name not in self.by_id}
        elif len(keys) == len(vocabulary) and keys.isdisjoint(self.by_name | self.by_id):
            self.by_id = _counted_off(keys) or self.by_id

    def exact(self, key: str) -> list[int]:
        """The class with this id, or else all that have this name."""
        named, position = self.by_name.get(key, []), self.by_id.get(key)
        if position is None:
            return named
        if named and position not in named:
            raise PreferError(
                f"{quote(key)} is the id of {quote(self.names[position])} and also another "
                "class's name, so it could mean either"
            )
        return [position]

    def loose(self, key: str) -> list[int]:
        """The classes with this name, whatever its case, underscores or Unicode form."""
        return self._by_plain_name.get(plain_name(key), [])

    def matches(self, key: str) -> list[int]:
        """As `exact` or `loose`, or else by a prompt, a synonym or a part of a name with commas."""
        if found := self.exact(key) or self.loose(key):
            return found
        found = self._by_plain_synonym.get(plain := plain_name(key), [])
        return [at for at in found if plain_name(self.names[at].split(",")[0]) == plain] or found

    def find(self, key: str, by_synonym: bool = False) -> list[int]:
        """Refuses a key that only loosely matches several names."""
        if found := self.exact(key):
            return found
        found = self.matches(key) if by_synonym else self.loose(key)
        if len(spellings := dict.fromkeys(self.names[at] for at in found)) > 1:
            raise PreferError(f"{quote(key)} matches each of {quote_some(spellings)}")
        return found

    @cached_property
    def _by_plain_name(self) -> dict[str, list[int]]:
        return _positions_by(map(plain_name, self.names))

    @cached_property
    def _by_plain_synonym(self) -> dict[str, list[int]]:
        prompts, synonyms = self.vocabulary.prompts, self.vocabulary.synonyms
        positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            others = name.split(",") if "," in name else []
            others += (prompts[at] or "",) if prompts else ()
            others += synonyms[at] if synonyms else ()
            for other in {plain_name(text.strip()) for text in others if text.strip()}:
                positions.setdefault(other, []).append(at)
        return positions


def _counted_off(keys: set[str]) -> dict[str, int]:
    """Each key's position, if the keys count from 0 or from 1 with no gap."""
    if not all(key.isdecimal() and len(key) < 10 for key in keys):
        return {}
    numbers = {key: int(key) for key in keys}
    first = min(numbers.values())
    if first > 1 or set(numbers.values()) != set(range(first, first + len(keys))):
        return {}
    return {key: number - first for key, number in numbers.items()}


def _positions_by(texts: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, text in enumerate(texts):
        positions.setdefault(text, []).append(position)
    return positions
