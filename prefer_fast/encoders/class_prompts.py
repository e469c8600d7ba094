"""What is said about each class, and its embeddings a chunk of classes at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from prefer_fast.encoders import Encoder
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary, prompt_name, quote_some
from prefer_fast.labels.vocabulary import log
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


class ClassPrompts:
    """Each class's plain prompt, and its domain prompts from templates or its own sentences."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        templates: Templates = None,
        prompts: Prompts = None,
        *,
        domains: bool = True,
    ) -> None:
        if templates is not None and prompts is not None:
            raise PreferError("give templates or prompts, not both")
        if not domains and (templates is not None or prompts is not None):
            raise PreferError(
                f"zero-shot uses only {CLASS_TEMPLATE!r}; for templates or prompts, take ensemble"
            )
        self.vocabulary = vocabulary
        self.templates = as_templates(templates) if prompts is None else None
        self.sentences = None if prompts is None else sentences_for(vocabulary, prompts)
        if not domains:
            self.templates, self.sentences = [], None

    def report(self, encoder: Encoder, is_whole: bool) -> None:
        """Log what will be encoded, so that a misread file shows before the long work."""
        names = self.vocabulary.names
        first = [CLASS_TEMPLATE.format(prompt_name(name)) for name in names[:3]]
        log.info("labels: %s; the first prompts: %s", f"{len(names):,}", quote_some(first))
        if is_whole and len(names) == 1:
            log.warning("there is only one label, so it is always the answer; labels go one a line")
        foreign = [name for name in names if not name.isascii() and _NO_LATIN.fullmatch(name)]
        if foreign and encoder.reads_only_english:
            log.warning(
                "%s was trained on English, and cannot read %s; translate such labels, or choose "
                "a multilingual model",
                encoder.identity,
                quote_some(foreign),
            )

    def chunks(self, device: torch.device) -> list[range]:
        """Runs of classes whose embeddings take a bounded amount of memory."""
        most = max(map(len, self.sentences or [self.templates or []])) + 1
        size = max(1, (1 << 17 if device.type == "cuda" else 1 << 13) // most)
        classes = range(len(self.vocabulary))
        return [classes[start : start + size] for start in classes[::size]]

    def content(self, chunk: range) -> tuple[list[str], list[str] | list[list[str]]]:
        """All the text that decides a chunk's embeddings: names, and templates or sentences."""
        names = [prompt_name(self.vocabulary.names[index]) for index in chunk]
        if self.sentences:
            return names, self.sentences[chunk.start : chunk.stop]
        return names, self.templates or []

    def embed(self, encoder: Encoder, chunks: Sequence[range]) -> Iterator[EmbeddedChunk]:
        """One result for each chunk. The next chunk is tokenized while a GPU encodes this one.

        That takes no thread, which would only hold the GIL against the one that queues the work.
        """
        if not chunks:
            return
        tower = encoder.text

        def tokenize(chunk: range) -> "Tokens":
            names, _ = self.content(chunk)
            if not self.sentences:
                return tower.tokenize_templates(names, [CLASS_TEMPLATE, *(self.templates or [])])
            plain = [name.join(around_slots(CLASS_TEMPLATE)) for name in names]
            return tower.tokenize_texts(plain + [s for c in chunk for s in self.sentences[c]])

        upcoming = map(tokenize, chunks)
        tokens = next(upcoming)
        for chunk in chunks:
            embeddings, cut_prompts = tower(tokens), tokens.cut
            tokens = next(upcoming, tokens)
            plain, domains = embeddings[: len(chunk)], embeddings[len(chunk) :]
            yield EmbeddedChunk(self._groups(chunk, plain, domains), cut_prompts)

    def _groups(self, chunk: range, plain: Tensor, domains: Tensor) -> list[Group]:
        if not self.sentences:
            by_template = domains.view(len(domains) // len(plain), *plain.shape)
            return [Group(slice(None), plain, by_template.transpose(0, 1))]
        counts = torch.tensor([len(self.sentences[index]) for index in chunk], device=plain.device)
        starts = counts.cumsum(0) - counts
        groups = []
        for count in counts.unique().tolist():
            rows = (counts == count).nonzero().squeeze(1)
            sentences = starts[rows, None] + torch.arange(count, device=plain.device)
            groups.append(Group(rows, plain[rows], domains[sentences]))
        return groups
