"""The paper's four benchmarks: how to recognise them, and the figures that it reports."""

from collections.abc import Collection
from typing import NamedTuple


class Benchmark(NamedTuple):
    name: str
    classes: int
    images: int
    domains: tuple[str, ...]  # each a domain's spellings, parted by spaces

    def domains_among(self, folders: Collection[str]) -> int:
        """How many of its domains these are, or 0 if any is foreign."""
        places = {word: at for at, words in enumerate(self.domains) for word in words.split()}
        found = {places.get("".join(filter(str.isalnum, name)).lower()) for name in folders}
        return 0 if None in found else len(found)


PACS = Benchmark("PACS", 7, 9_991, ("artpainting", "cartoon", "photo", "sketch"))
OFFICE_HOME = Benchmark("OfficeHome", 65, 15_588, ("art", "clipart", "product", "realworld"))
VLCS = Benchmark(
    "VLCS", 5, 10_729, ("caltech caltech101", "labelme", "pascal voc voc2007", "sun sun09")
)
DOMAIN_NET = Benchmark(
    "DomainNet", 345, 586_575, ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
)
BENCHMARKS = (PACS, OFFICE_HOME, VLCS, DOMAIN_NET)

# One distribution of VLCS numbers its class folders.
VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}


def recognise(domains: Collection[str], classes: int) -> Benchmark | None:
    """The benchmark that has exactly these domains and this many classes."""
    for benchmark in BENCHMARKS:
        has_every_domain = benchmark.domains_among(domains) == len(benchmark.domains)
        if has_every_domain and classes == benchmark.classes:
            return benchmark
    return None


# Top-1 in percent as the paper prints it: RN50 on the four benchmarks, then ViT-B-16.
_MODELS = ("RN50-quickgelu/openai", "ViT-B-16-quickgelu/openai")
_ZERO_SHOT = (91.8, 71.5, 76.0, 47.5, 96.5, 79.6, 76.7, 57.4)
_PREFER = (93.6, 75.8, 83.5, 50.3, 98.0, 84.2, 86.1, 60.6)
_REPORTED = {
    "table2": {
        "CLIP-ZS": _ZERO_SHOT,
        "Prefer": _PREFER,
        "DUPRG, source-free": (93.1, 73.0, 81.2, 48.4, 96.9, 82.2, 82.9, 57.2),
        "PromptStyler, source-free": (93.1, 72.9, 82.3, 48.5, 96.8, 81.8, 83.7, 56.7),
        "DPStyler, source-free": (93.2, 72.5, 82.5, 48.0, 97.1, 82.8, 84.0, 58.4),
        "PromptTA, source-free": (93.1, 73.1, 82.8, 48.6, 97.2, 82.6, 84.2, 58.3),
        "CLIP-Adapter, multi-source": (92.3, 73.4, 80.1, 50.1, 97.2, 83.0, 84.4, 58.8),
        "CoOp, multi-source": (92.8, 75.8, 81.2, 49.5, 96.4, 81.7, 83.8, 58.9),
        "CoCoOp, multi-source": (92.9, 76.5, 82.4, 49.8, 97.4, 83.3, 85.3, 59.7),
        "MaPLe, multi-source": (93.0, 77.0, 80.9, 49.6, 97.6, 83.4, 84.6, 61.3),
        "DPL, multi-source": (92.8, 75.2, 82.1, 49.9, 97.8, 83.6, 84.8, 60.3),
        "StyLIP, multi-source": (93.8, 74.8, 83.2, 51.3, 98.1, 84.6, 86.9, 62.3),
        "CLIPCEIL, multi-source": (92.8, 76.6, 83.5, 51.6, 97.6, 85.4, 87.4, 62.0),
    },
    "table3": {
        "CLIP-ZS": _ZERO_SHOT,
        "Prefer, similarity only": (92.5, 72.8, 78.4, 48.1, 97.1, 80.7, 81.8, 58.2),
        "Prefer, variance only": (92.3, 73.0, 78.6, 48.0, 97.0, 81.1, 82.0, 58.0),
        "Prefer": _PREFER,
    },
}


def reported(table: str, model: str | None, benchmark: Benchmark | None) -> dict[str, float]:
    """One column of the paper's table, by method; empty where it has no such column."""
    if model not in _MODELS or benchmark is None:
        return {}
    column = _MODELS.index(model) * len(BENCHMARKS) + BENCHMARKS.index(benchmark)
    return {method: figures[column] for method, figures in _REPORTED[table].items()}
