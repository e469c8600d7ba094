"""Class labels: reading them from users' files, checking them, and cleaning them for prompts."""

from prefer_fast.labels.cleaning import plain_name, prompt_name
from prefer_fast.labels.reading import Labels, as_vocabulary, read_labels
from prefer_fast.labels.vocabulary import Vocabulary, quote_some, report_repeats

__all__ = [
    "Labels",
    "Vocabulary",
    "as_vocabulary",
    "plain_name",
    "prompt_name",
    "quote_some",
    "read_labels",
    "report_repeats",
]
