"""Which class each image belongs to, in the vocabulary that it is classified against."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prefer_fast.errors import PreferError
from prefer_fast.evaluation.benchmarks import VLCS, VLCS_CLASSES
from prefer_fast.evaluation.layouts import Listing
from prefer_fast.labels import Vocabulary, plain_name, quote_some
from prefer_fast.labels.lookup import ClassLookup

_CODE = re.compile(r"n?\d+")  # a number or a WordNet id


@dataclass(frozen=True)
class Labelling:
    """`rows`, `labels` and `domains` are [N]; `rows` are the images' places in their source."""

    vocabulary: Vocabulary
    rows: np.ndarray
    labels: np.ndarray
    domains: np.ndarray
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, listing: Listing) -> "Labelling":
        """Folders such as `Alarm_Clock` and `alarm clock` are one class."""
        folders = sorted(set(listing.classes))
        numbered = set(folders) <= VLCS_CLASSES.keys() and VLCS.domains_among(set(listing.domains))
        spellings = {plain_name(folder): folder for folder in reversed(folders)}
        names = sorted(spellings.values())
        positions = {name: at for at, name in enumerate(names)}
        label_of = {folder: positions[spellings[plain_name(folder)]] for folder in folders}
        labels = np.array([label_of[folder] for folder in listing.classes])
        vocabulary = Vocabulary([VLCS_CLASSES[name] for name in names] if numbered else names)
        rows, domains = np.arange(len(labels)), np.array(listing.domains)
        return cls(vocabulary, rows, labels, domains, tuple(listing.notes))

    def against(self, vocabulary: Vocabulary | None) -> "Labelling":
        """These images in another vocabulary, less those whose class it lacks."""
        names = self.vocabulary.names
        if vocabulary is None:
            if all(map(_CODE.fullmatch, names)):
                return self.noting("The class names are codes; --labels gives them words.")
            return self
        labels = np.array(_positions(names, vocabulary))[self.labels]
        known = labels >= 0
        missing = quote_some([names[at] for at in np.unique(self.labels[~known])])
        relabelled = replace(self, vocabulary=vocabulary, labels=labels)
        return relabelled.only(known, f"whose class is not among the labels: {missing}")

    def only(self, kept: np.ndarray, why_not: str) -> "Labelling":
        """The images that the bool [N] marks. `why_not` describes the others."""
        if kept.all():
            return self
        if not kept.any():
            raise PreferError(f"there are only images {why_not}")
        rows, labels, domains = self.rows[kept], self.labels[kept], self.domains[kept]
        fewer = replace(self, rows=rows, labels=labels, domains=domains)
        return fewer.noting(f"Left out {np.sum(~kept):,} of {len(kept):,} images {why_not}")

    def noting(self, note: str) -> "Labelling":
        return replace(self, notes=(*self.notes, note))


def _positions(names: Sequence[str], vocabulary: Vocabulary) -> list[int]:
    """Each name's place, or -1. Of repeated labels it is the first, which wins their tie."""
    lookup = ClassLookup(vocabulary, names)
    return [min(lookup.find(name, by_synonym=True), default=-1) for name in names]
