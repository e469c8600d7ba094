"""The tree that a vocabulary's lineages form, and its cut at any level."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from prefer_fast.labels.vocabulary import PATH_MARK, Lineage, Vocabulary


class Level(NamedTuple):
    nodes: np.ndarray  # int64 [G], in the order of their first classes
    group_of_class: np.ndarray  # int64 [C], into `nodes`


class Taxonomy:
    """Node c is class c, and the ancestors that are not classes follow.

    `nodes` names them all. `parent` and `depth` are int64 [N]; the top has parent -1 and depth 1.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.classes = len(vocabulary)
        lineages = vocabulary.parents or [()] * self.classes
        ids = vocabulary.ids
        distinct = {id(lineage): lineage for lineage in lineages}
        ancestor_names = {step.name for lineage in distinct.values() for step in lineage}
        may_be_ancestors: dict[tuple[str, ...], list[int]] = {}
        for position, name in enumerate(vocabulary.names):
            if name in ancestor_names:
                path = (*(step.name for step in lineages[position]), name)
                may_be_ancestors.setdefault(path, []).append(position)

        added: list[Lineage] = []
        parents: dict[int, int] = {}
        children: dict[tuple[int, str], dict[str | None, int]] = {}

        def node_for(lineage: Lineage, parent: int) -> int:
            """Namesakes under one parent are one node, unless their ids differ."""
            name, id_ = lineage[-1]
            namesakes = children.setdefault((parent, name), {})
            if namesakes and (id_ is None or id_ in namesakes):
                return namesakes.get(id_, next(iter(namesakes.values())))
            matching = may_be_ancestors.get(tuple(step.name for step in lineage), [])
            node = next((c for c in matching if not (id_ and ids) or ids[c] == id_), None)
            if node is None:
                node = self.classes + len(added)
                added.append(lineage)
                parents[node] = parent
            namesakes[id_] = node
            return node

        ends = {}
        # Those with ids first, so that an ancestor given only by name joins one of them.
        for key, lineage in sorted(distinct.items(), key=lambda pair: not _has_ids(pair[1])):
            ends[key] = -1
            for depth in range(len(lineage)):
                ends[key] = node_for(lineage[: depth + 1], ends[key])
        self.parent = np.array([*map(ends.__getitem__, map(id, lineages)), *parents.values()])
        self.depth = np.array([*(len(one) + 1 for one in lineages), *map(len, added)])
        self.nodes = Vocabulary.unchecked(
            names=vocabulary.names + [lineage[-1].name for lineage in added],
            ids=ids and ids + list(map(_id_or_path, added)),
            parents=lineages + [lineage[:-1] for lineage in added],
        )

    @property
    def levels(self) -> int:
        return int(self.depth.max())

    def above(self, nodes: np.ndarray, level: int | np.ndarray) -> np.ndarray:
        """Each node's ancestor on this level, or itself if it lies no deeper."""
        while (deeper := self.depth[nodes] > level).any():
            nodes = np.where(deeper, self.parent[nodes], nodes)
        return nodes

    def level(self, level: int) -> Level:
        return _in_order(self.above(np.arange(self.classes), level))

    @cached_property
    def families(self) -> tuple[Level, np.ndarray, np.ndarray]:
        """Classes grouped so that every ancestor covers a run of groups.

        Also gives the ancestors [A], and their runs [A, 2] as first group and end.
        """
        ancestors = np.unique(self.parent[self.parent >= 0])
        classes = np.arange(self.classes)
        family = np.where(np.isin(classes, ancestors), classes, self.parent[classes])
        heads = np.unique(family)  # -1 stands for the classes that are alone at the top
        paths = np.stack([self.above(heads, level) for level in range(1, self.levels + 1)])
        paths[:, heads < 0] = -1
        order = np.lexsort(paths[::-1])
        runs = np.zeros((len(self.parent), 2), np.int64)
        for level, row in enumerate(paths[:, order], 1):
            nodes, first, count = np.unique(row, return_index=True, return_counts=True)
            own = (nodes >= 0) & (self.depth[nodes] == level)
            runs[nodes[own]] = np.stack([first, first + count], 1)[own]
        groups = order.argsort()[np.searchsorted(heads, family)]
        return Level(heads[order], groups), ancestors, runs[ancestors]


def _has_ids(lineage: Lineage) -> bool:
    return any(step.id for step in lineage)


def _id_or_path(lineage: Lineage) -> str:
    return lineage[-1].id or PATH_MARK.join(step.name for step in lineage)


def _in_order(node_of_class: np.ndarray) -> Level:
    nodes, first, groups = np.unique(node_of_class, return_index=True, return_inverse=True)
    order = first.argsort()
    return Level(nodes[order], order.argsort()[groups])
