"""CLIP's tokens for many prompts, tokenizing each word, name and template once.

CLIP's pattern never matches across a space, so a text's tokens are its words' tokens in a row.
Only the cleaning beforehand (ftfy, HTML entities) looks across words, so pieces are tokenized
apart only when it provably leaves the whole prompt alone.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import ftfy
import numpy as np
import open_clip
import torch
from ftfy.badness import is_bad
from torch import Tensor

from prefer_fast.prompts.templates import around_slots

_SPECIAL_TOKEN = re.compile(r"<(?=(?:start|end)_of_text>)")
_CACHED_WORDS = 1 << 18
_MOJIBAKE_REACH = 3  # ftfy's patterns see no more plain characters than this beside a name

_Group = tuple[list[int], list[list[int]], list[int]]  # a head, many middles and a tail


class Tokens(NamedTuple):
    """`ids` [N, L] is zero past each row's length [N]. `cut` rows did not fit the context."""

    ids: Tensor
    lengths: Tensor
    cut: int


def as_plain_text(text: str) -> str:
    """Spell `<end_of_text>` so that it reads as words and does not end the prompt."""
    return _SPECIAL_TOKEN.sub("< ", text) if "<" in text else text


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and "&" not in text


class PromptTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.context = tokenizer.context_length
        self._word = lru_cache(_CACHED_WORDS)(self._tokenize_word)

    @staticmethod
    def fits(tokenizer: Any) -> bool:
        return (
            type(tokenizer) is open_clip.SimpleTokenizer
            and tokenizer.clean_fn is open_clip.tokenizer.get_clean_fn("lower")
            and tokenizer.reduction_fn is None
            and len(tokenizer.all_special_ids) == 2
        )

    def _tokenize_word(self, word: str) -> list[int]:
        clip = self.tokenizer
        if len(clip.cache) > _CACHED_WORDS:
            clip.cache = {}  # open_clip's own cache has no bound
        spelled = (
            "".join([clip.byte_encoder[byte] for byte in piece.encode()])
            for piece in clip.pat.findall(as_plain_text(word))
        )
        return [clip.encoder[part] for piece in spelled for part in clip.bpe(piece).split(" ")]

    def _words(self, clean: str) -> list[int]:
        return list(chain.from_iterable(map(self._word, clean.lower().split())))

    def _text(self, text: str) -> list[int]:
        return self._words(text if _is_plain(text) else self.tokenizer.clean_fn(text))

    def texts(self, texts: Sequence[str]) -> Tokens:
        """One row for each text."""
        return self._join([([], [self._text(text) for text in texts], [])])

    def templates(self, names: Sequence[str], templates: Sequence[str]) -> Tokens:
        """One row for each template and name, template by template."""
        pieces = [around_slots(template) for template in templates]
        contexts = {(p[0][-_MOJIBAKE_REACH:], p[-1][:_MOJIBAKE_REACH]) for p in pieces}
        inert = [_is_plain(name) or self._survives_cleaning(name, contexts) for name in names]
        names_by_glue: dict[tuple[str, str], list[list[int]]] = {}
        groups: list[_Group] = []
        for literal in pieces:
            if len(literal) != 2 or not _is_plain("".join(literal)):
                groups.append(([], [self._text(name.join(literal)) for name in names], []))
                continue
            # Punctuation that touches the slot is part of the name's word: "{}." or "({})".
            head, _, left = literal[0].rpartition(" ")
            right, _, tail = literal[1].partition(" ")
            if (left, right) not in names_by_glue:
                names_by_glue[left, right] = [self._words(left + name + right) for name in names]
            head_ids, middles = self._words(head), names_by_glue[left, right]
            tail_ids = self._words(tail)
            if all(inert):
                groups.append((head_ids, middles, tail_ids))
            else:
                whole = [
                    head_ids + middle + tail_ids if safe else self._text(name.join(literal))
                    for name, middle, safe in zip(names, middles, inert, strict=True)
                ]
                groups.append(([], whole, []))
        return self._join(groups)

    @staticmethod
    def _survives_cleaning(name: str, contexts: set[tuple[str, str]]) -> bool:
        return (
            name.isprintable()
            and not re.search(r"&(?! )", name)
            and ftfy.fix_text(name) == name
            and not any(is_bad(before + name + after) for before, after in contexts)
        )

    def _join(self, groups: list[_Group]) -> Tokens:
        """Rows of start + head + middle + tail + end, for each middle of each group."""
        room = self.context - 2
        padded = {id(middles): middles for _, middles, _ in groups}
        arrays = {key: _pad(middles, room) for key, middles in padded.items()}
        lengths = np.stack(
            [len(head) + arrays[id(middles)][1] + len(tail) for head, middles, tail in groups]
        )
        cut = int((lengths > room).sum())
        lengths = np.minimum(lengths, room) + 2
        width = int(lengths.max())
        # Whatever falls past the context lands in a spare column, which is dropped.
        ids = np.zeros((*lengths.shape, width + 1), np.int32)
        rows = np.arange(lengths.shape[1])
        for block, ends, (head, middles, tail) in zip(ids, lengths - 1, groups, strict=True):
            middle, sizes = arrays[id(middles)]
            start = [self.tokenizer.sot_token_id, *head][:width]
            block[:, : len(start)] = start
            fitting = middle[:, : width - len(start)]
            block[:, len(start) : len(start) + fitting.shape[1]] = fitting
            columns = len(start) + sizes[:, None] + np.arange(len(tail))
            block[rows[:, None], np.minimum(columns, width)] = tail
            block[rows, ends] = self.tokenizer.eot_token_id
        flat = torch.from_numpy(ids.reshape(-1, width + 1))[:, :width]
        return Tokens(flat, torch.from_numpy(lengths.reshape(-1)), cut)


def _pad(rows: list[list[int]], room: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `room` ids of each row, zero-padded [N, L], and the full lengths [N]."""
    sizes = np.fromiter(map(len, rows), np.int64, len(rows))
    ids = np.zeros((len(rows), min(sizes.max(), room)), np.int32)
    filled = np.arange(ids.shape[1]) < sizes[:, None]
    ids[filled] = np.fromiter(chain.from_iterable(row[:room] for row in rows), np.int32)
    return ids, sizes
