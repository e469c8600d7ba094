"""One image's result."""

from dataclasses import dataclass


@dataclass(slots=True)
class Row:
    """The best labels first, or else an `error` and no labels."""

    path: str
    labels: list[str]
    ids: list[str] | None
    probabilities: list[float]
    error: str | None = None

    def captions(self) -> list[str]:
        """The labels for a person to read, each with its id where there are ids."""
        if not self.ids:
            return self.labels
        return [f"{label} [{id_}]" for label, id_ in zip(self.labels, self.ids, strict=True)]
