"""What is said about each class, and its embeddings a chunk of classes at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
import torch.nn.functional as nnf
from torch import Tensor

from prefer_fast.encoders import Encoder
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary, quote_some
from prefer_fast.labels.vocabulary import log
from prefer_fast.labels.wording import wordings
from prefer_fast.prompts.files import sentences_for
from prefer_fast.prompts.templates import CLASS_TEMPLATE, around_slots, as_templates
from prefer_fast.runtime.files import PathLike

if TYPE_CHECKING:
    from prefer_fast.encoders.tokens import Tokens

Templates: TypeAlias = Sequence[str] | PathLike | None
Prompts: TypeAlias = Mapping[str, Sequence[str]] | PathLike | None

# Has letters, and none of them Latin.
_NO_LATIN = re.compile(r"(?=.*[^\W\d_])[^A-Za-z\u00c0-\u024f]+")


class Group(NamedTuple):
    """The classes of a chunk that have the same number of domain prompts."""

    rows: Tensor | slice  # their places in the chunk
    class_embeddings: Tensor  # float32 [n, F]
    domain_embeddings: Tensor  # float32 [n, D, F]


class EmbeddedChunk(NamedTuple):
    groups: list[Group]
    cut_prompts: int  # how many did not fit the model's context


def class_chunks(classes: int, embeddings_each: int, device: torch.device) -> list[range]:
    """Runs of classes whose embeddings take a bounded amount of memory."""
    size = max(1, (1 << 17 if device.type == "cuda" else 1 << 13) // embeddings_each)
    return [range(start, min(start + size, classes)) for start in range(0, classes, size)]


class ClassPrompts:
    """Each class's plain prompt, and its domain prompts from templates or its own sentences."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        templates: Templates = None,
        prompts: Prompts = None,
        *,
        domains: bool = True,
        verbatim: bool = False,
    ) -> None:
        if verbatim and (templates is not None or prompts is not None):
            raise PreferError("verbatim texts take neither templates nor prompts")
        if templates is not None and prompts is not None:
            raise PreferError("give templates or prompts, not both")
        if not domains and (templates is not None or prompts is not None):
            raise PreferError(
                f"zero-shot uses only {CLASS_TEMPLATE!r}; for templates or prompts, take ensemble"
            )
        self.vocabulary = vocabulary
        self.templates = as_templates(templates) if prompts is None else None
        self.sentences = None if prompts is None else sentences_for(vocabulary, prompts)
        self.verbatim = verbatim
        self.plain_template = "{}" if verbatim else CLASS_TEMPLATE
        if verbatim or not domains:
            self.templates, self.sentences = [], None

    def report(self, encoder: Encoder, is_whole: bool) -> None:
        """Log what will be encoded, so that a misread file shows before the long work."""
        names, prompts = self.vocabulary.names, self.vocabulary.prompts
        if prompts:
            names = [prompt or name for name, prompt in zip(names, prompts, strict=True)]
        first = [self._plain(own[-1]) for own in self._wordings(range(min(3, len(names))))]
        log.info("labels: %s; the first prompts: %s", f"{len(names):,}", quote_some(first))
        if is_whole and len(names) == 1:
            log.warning("there is only one label, so it is always the answer; labels go one a line")
        foreign = [name for name in names if not name.isascii() and _NO_LATIN.fullmatch(name)]
        if foreign and encoder.reads_only_english:
            log.warning(
                "%s was trained on English, and cannot read %s; give such labels an English "
                "prompt column, or choose a multilingual model",
                encoder.identity,
                quote_some(foreign),
            )

    def chunks(self, device: torch.device) -> list[range]:
        most = max(map(len, self.sentences or [self.templates or []])) + 1
        most *= 2 if self.vocabulary.synonyms or self.vocabulary.parents else 1
        return class_chunks(len(self.vocabulary), most, device)

    def _wordings(self, chunk: range) -> list[list[str]]:
        return [wordings(self.vocabulary, position, self.verbatim) for position in chunk]

    def _plain(self, wording: str) -> str:
        return wording.join(around_slots(self.plain_template))

    def content(self, chunk: range) -> object:
        """All the text that decides a chunk's embeddings."""
        said = self.sentences[chunk.start : chunk.stop] if self.sentences else self.templates
        return self._wordings(chunk), self.plain_template, said

    def embed(self, encoder: Encoder, chunks: Sequence[range]) -> Iterator[EmbeddedChunk]:
        """One result for each chunk. The next chunk is tokenized while a GPU encodes this one.

        That takes no thread, which would only hold the GIL against the one that queues the work.
        """
        if not chunks:
            return
        tower = encoder.text

        def tokenize(chunk: range) -> tuple["Tokens", list[int]]:
            by_class = self._wordings(chunk)
            texts, counts = list(chain.from_iterable(by_class)), list(map(len, by_class))
            if self.sentences:
                sentences = [sentence for c in chunk for sentence in self.sentences[c]]
                return tower.tokenize_texts([*map(self._plain, texts), *sentences]), counts
            templates = [self.plain_template, *(self.templates or [])]
            return tower.tokenize_templates(texts, templates), counts

        upcoming = map(tokenize, chunks)
        following = next(upcoming)
        for chunk in chunks:
            tokens, counts = following
            embeddings = tower(tokens)
            following = next(upcoming, following)
            yield EmbeddedChunk(self._groups(chunk, embeddings, counts), tokens.cut)

    def _groups(self, chunk: range, embeddings: Tensor, wording_counts: list[int]) -> list[Group]:
        texts = sum(wording_counts)
        if not self.sentences:
            merged = _merge_wordings(embeddings.unflatten(0, (-1, texts)), wording_counts)
            domains = merged if self.verbatim else merged[1:]  # a lone text is its own domain
            return [Group(slice(None), merged[0], domains.transpose(0, 1))]
        plain = _merge_wordings(embeddings[None, :texts], wording_counts)[0]
        domains = embeddings[texts:]
        counts = torch.tensor([len(self.sentences[index]) for index in chunk], device=plain.device)
        starts = counts.cumsum(0) - counts
        groups = []
        for count in counts.unique().tolist():
            rows = (counts == count).nonzero().squeeze(1)
            sentences = starts[rows, None] + torch.arange(count, device=plain.device)
            groups.append(Group(rows, plain[rows], domains[sentences]))
        return groups


def _merge_wordings(embeddings: Tensor, counts: list[int]) -> Tensor:
    """[T, all wordings, F] -> unit [T, classes, F]: each class's first, plus its others' mean."""
    if len(counts) == embeddings.shape[1]:
        return embeddings
    others = torch.tensor(counts, device=embeddings.device) - 1
    first = (others + 1).cumsum(0) - others - 1
    merged, shares = embeddings[:, first], 1 / others.clamp(min=1)
    for rank in range(1, max(counts)):
        share = shares.where(others >= rank, 0)[:, None]
        merged.addcmul_(embeddings[:, first + others.clamp(max=rank)], share)
    return nnf.normalize(merged, dim=2)
