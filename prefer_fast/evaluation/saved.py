"""How good a saved classifier is on labelled images. It keeps a few numbers for each image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from prefer_fast.classifier.api import Classifier
from prefer_fast.classifier.asking import Question, answerer_for
from prefer_fast.encoders.embedding_files import as_embeddings, open_embeddings
from prefer_fast.errors import PreferError
from prefer_fast.evaluation import statistics
from prefer_fast.evaluation.cache import cached_batches
from prefer_fast.evaluation.datasets import Labelled, open_labelled
from prefer_fast.evaluation.findings import Record
from prefer_fast.evaluation.floors import describe_floor, suggest_floor
from prefer_fast.evaluation.settings import Split
from prefer_fast.labels import quote_some
from prefer_fast.labels.lookup import ClassLookup
from prefer_fast.labels.taxonomy import Taxonomy
from prefer_fast.ops.chunks import spans

_ROWS_AT_ONCE = 4096
_CONFUSIONS = 10


class _Answers(NamedTuple):
    """For the N images that could be read."""

    truth: np.ndarray  # [N], into the data's own class names
    classes: np.ndarray  # [N, up to 5]
    levels: np.ndarray  # [N, levels]: the best node on each
    scores: np.ndarray  # [N]: the best class's


def evaluate_classifier(
    classifier: Classifier,
    data: Path,
    *,
    split: Split = "all",
    min_score: float | None = None,
    cache: Path | None = None,
    progress: bool = True,
) -> Record:
    """What `evaluate --classifier --format json` gives for one data set, in percent.

    Images of classes that the classifier lacks are strangers, which a floor should reject.
    """
    min_score = Question(min_score=min_score).min_score
    labelled, taxonomy = open_labelled(data, split), Taxonomy(classifier.vocabulary)
    names = labelled.labelling.vocabulary.names
    meant = _nodes_meant(names, classifier, taxonomy)
    if not any(meant):
        raise PreferError(
            f"none of the classes in {data} ({quote_some(names)}) is among the classifier's, such "
            f"as {quote_some(classifier.labels[:3])}"
        )
    every = _answer(
        classifier, taxonomy, labelled, _embeddings(classifier, labelled, cache, progress)
    )
    is_known = np.array(list(map(bool, meant)))[every.truth]
    if not is_known.any():
        raise PreferError(f"no image in {data} of a class that the classifier has could be read")
    known = _Answers(*(part[is_known] for part in every))
    hits = _hits(known.truth, known.classes, meant, taxonomy)
    right = hits[:, 0]
    floors = {"suggested": suggest_floor(known.scores, every.scores[~is_known]), "given": min_score}
    confusions = Counter(
        zip(known.truth[~right].tolist(), known.classes[~right, 0].tolist(), strict=True)
    )
    return {
        "data": str(data),
        "images": len(right),
        "failed": len(labelled.labelling.rows) - len(is_known),
        "strangers": int(np.sum(~is_known)),
        "stranger_classes": [name for name, nodes in zip(names, meant, strict=True) if not nodes],
        "notes": list(labelled.labelling.notes),
        "top1": statistics.accuracy([right])._asdict(),
        "top5": statistics.accuracy([np.asarray(hits.any(1))])._asdict(),
        "levels": list(_by_level(known, meant, taxonomy)),
        "classes": _by_class(known.truth, right, names),
        "confusions": [
            {"class": names[truth], "taken_for": classifier.labels[taken], "images": count}
            for (truth, taken), count in confusions.most_common(_CONFUSIONS)
        ],
        "floors": [
            {"floor": kind} | describe_floor(floor, known.scores, right, every.scores[~is_known])
            for kind, floor in floors.items()
            if floor is not None
        ],
    }


def _nodes_meant(
    names: Sequence[str], classifier: Classifier, taxonomy: Taxonomy
) -> list[list[int]]:
    """A name means every class that has it, as a synonym too, or else the ancestors that do."""
    classes, nodes = ClassLookup(classifier.vocabulary, names), ClassLookup(taxonomy.nodes, names)
    return [classes.matches(name) or nodes.matches(name) for name in names]


def _embeddings(
    classifier: Classifier, labelled: Labelled, cache: Path | None, progress: bool
) -> Iterator[Tensor]:
    rows = labelled.labelling.rows
    if labelled.images is not None:
        paths = [labelled.images[row] for row in rows]
        yield from (
            b.embeddings for b in cached_batches(paths, classifier.encoder, cache, progress)
        )
        return
    with open_embeddings(labelled.path) as file:
        file.maker.check(classifier.model)
        for some in spans(len(rows), _ROWS_AT_ONCE):
            yield as_embeddings(file.rows[rows[some]])


def _answer(
    classifier: Classifier, taxonomy: Taxonomy, labelled: Labelled, batches: Iterator[Tensor]
) -> _Answers:
    vocabulary = classifier.vocabulary
    levels = range(1, taxonomy.levels + 1 if vocabulary.parents else 1)
    heads = [answerer_for(Question(level=n), classifier.head, vocabulary).head for n in levels]
    nodes = [taxonomy.level(n).nodes for n in levels]
    parts: list[tuple[Any, ...]] = []
    for embeddings in batches:
        embeddings = embeddings.to(classifier.device)
        prediction = classifier.predict_embeddings(embeddings)
        best = np.empty((len(embeddings), len(levels)), np.int64)
        for column, head in enumerate(heads):
            best[:, column] = nodes[column][head(embeddings, 1).indices[:, 0].cpu().numpy()]
        parts.append((prediction.indices.numpy(), best, prediction.scores[:, 0].numpy()))
    columns = [labelled.labelling.labels, *map(np.concatenate, zip(*parts, strict=True))]
    return _Answers(*(column[columns[1][:, 0] >= 0] for column in columns))


def _hits(
    truth: np.ndarray, answers: np.ndarray, meant: list[list[int]], taxonomy: Taxonomy
) -> np.ndarray:
    """bool [N, k]: whether each answer is a node that is meant, or lies below one."""
    size = len(taxonomy.parent)
    pairs = [own * size + node for own, nodes in enumerate(meant) for node in nodes]
    hits = np.zeros(answers.shape, bool)
    for level in range(taxonomy.levels, 0, -1):
        answers = taxonomy.above(answers, level)
        hits |= np.isin(truth[:, None] * size + answers, pairs)
    return hits


def _by_level(known: _Answers, meant: list[list[int]], taxonomy: Taxonomy) -> Iterator[Record]:
    """An image that is labelled only as `dog` says nothing of the levels below that."""
    is_ancestor = np.isin(np.arange(len(taxonomy.parent)), taxonomy.parent)
    for level, answers in enumerate(known.levels.T, 1):
        says = ~is_ancestor | (taxonomy.depth >= level)
        cut = [
            taxonomy.above(np.array(nodes, np.int64)[says[nodes]], level).tolist()
            for nodes in meant
        ]
        counted = np.array(list(map(bool, cut)))[known.truth]
        if counted.any():
            hits = _hits(known.truth[counted], answers[counted, None], cut, taxonomy)[:, 0]
            yield {"level": level, "images": len(hits), "top1": 100 * float(hits.mean())}


def _by_class(truth: np.ndarray, right: np.ndarray, names: list[str]) -> list[Record]:
    """The worst first."""
    images, hits = np.bincount(truth), np.bincount(truth, right)
    records: list[Record] = [
        {"class": names[own], "images": int(images[own]), "top1": 100 * hits[own] / images[own]}
        for own in np.flatnonzero(images)
    ]
    return sorted(records, key=lambda record: record["top1"])
