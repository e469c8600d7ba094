"""Have an LLM imagine visual domains, then describe each class in each of them."""

import math
import re
import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels import Labels, as_vocabulary
from prefer_fast.labels.vocabulary import log, quote, repeats
from prefer_fast.labels.wording import wordings
from prefer_fast.prompts import instructions
from prefer_fast.prompts.instructions import NoAnswerError, class_question, domains_question
from prefer_fast.prompts.journal import Journal
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.progress import progress_bar

if TYPE_CHECKING:
    from prefer_fast.prompts.llm import Llm


@dataclass
class PromptReport:
    """What a run did and cost. For a dry run, the requests and tokens are estimates."""

    already_stored: int = 0
    written: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # label -> why it has no prompts
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


def generate_prompts(
    labels: Labels,
    output: PathLike,
    *,
    domains: int = instructions.DEFAULT_DOMAINS,
    model: str = instructions.DEFAULT_LLM,
    base_url: str | None = None,
    api_key: str | None = None,
    concurrency: int = instructions.DEFAULT_CONCURRENCY,
    max_tokens: int | None = None,
    timeout: float = instructions.DEFAULT_TIMEOUT,
    dry_run: bool = False,
    progress: bool = True,
) -> PromptReport:
    """Have an LLM describe each class that `output` does not have yet, once for each domain.

    A class that gets no usable answer is listed in the report's `failed`; call again to retry only
    those. What no retry can mend, such as a bad key, raises PreferError at once.

    Args:
        labels: As for `Classifier.build`.
        output: The JSON Lines file to write, or to resume.
        domains: How many visual domains the LLM imagines.
        model: The LLM's name on the server.
        base_url: An OpenAI-compatible server; by default OPENAI_BASE_URL, or OpenAI.
        api_key: By default OPENAI_API_KEY, but only for those two servers.
        concurrency: The most requests in flight at once.
        max_tokens: The most tokens in one answer; by default enough for the domains.
        timeout: Seconds to wait for one answer.
        dry_run: Estimate the requests and tokens, and send nothing.
        progress: Whether to show a bar on a terminal.
    """
    _check_count("domains", domains, limits.MAX_PROMPTS_PER_CLASS)
    _check_count("concurrency", concurrency, limits.MAX_CONCURRENT_REQUESTS)
    if max_tokens is not None:
        _check_count("max_tokens", max_tokens, limits.MAX_ANSWER_TOKENS)
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise PreferError(f"timeout must be a positive number of seconds; got {timeout!r}")
    vocabulary = as_vocabulary(labels)
    # What the LLM is asked about, under the label by which a build will look it up.
    labels_and_names = list(zip(vocabulary.paths(), vocabulary.names, strict=True))
    subjects = {
        path.strip(): wordings(vocabulary, at)[:2][-1]
        for at, (path, _) in enumerate(labels_and_names)
    }
    repeated = set(repeats(vocabulary.names))
    sole_names = {path: name for path, name in labels_and_names if name not in repeated}
    journal = Journal(output)

    def remaining() -> dict[str, str]:
        if journal.domains and len(journal.domains) != domains:
            raise PreferError(
                f"{output} was started with {len(journal.domains)} domains, not {domains}; "
                "ask for as many, or choose another name"
            )
        return {
            label: subjects[label]
            for label in subjects
            if label not in journal.labels and sole_names.get(label) not in journal.labels
        }

    pending = remaining()
    report = PromptReport(already_stored=len(subjects) - len(pending))
    if dry_run or not pending:
        _estimate(report, list(pending.values()), journal.domains, domains)
        return report

    from prefer_fast.prompts.llm import Llm  # only a real run loads openai

    llm = Llm(model, base_url, api_key, max_tokens, timeout)
    with journal.writing(), closing(llm):
        pending = remaining()
        if not journal.domains:
            journal.add_domains(_ask_for_domains(llm, domains))
        answers = _describe_classes(llm, pending, journal.domains, concurrency)
        with progress_bar("Writing prompts", len(pending), progress) as advance, closing(answers):
            for label, answer in answers:
                if isinstance(answer, NoAnswerError):
                    report.failed[label] = str(answer)
                    log.warning("no prompts for %s: %s", quote(label), answer)
                else:
                    journal.add_class(label, answer, llm.model)
                    report.written += 1
                    _warn_if_off_topic(pending[label], answer)
                advance(1, f"{llm.input_tokens:,} tokens in, {llm.output_tokens:,} out")
    report.requests = llm.requests
    report.input_tokens, report.output_tokens = llm.input_tokens, llm.output_tokens
    return report


def _describe_classes(
    llm: "Llm", subjects: dict[str, str], domains: list[str], concurrency: int
) -> Generator[tuple[str, list[str] | NoAnswerError], None, None]:
    """Each label's sentences, or why it has none, as they arrive."""
    stopped = threading.Event()

    def describe(label: str) -> tuple[str, list[str] | NoAnswerError] | None:
        if stopped.is_set():
            return None
        try:
            return label, llm.ask(class_question(subjects[label], domains))
        except NoAnswerError as error:
            return label, error
        except Exception:
            stopped.set()  # or this thread would start on the next label
            raise

    # Unlike concurrent.futures, this pool does not keep an interrupted program waiting.
    with ThreadPool(min(concurrency, len(subjects)) or 1) as pool:
        yield from filter(None, pool.imap_unordered(describe, subjects))


def _ask_for_domains(llm: "Llm", count: int) -> list[str]:
    try:
        return llm.ask(domains_question(count))
    except NoAnswerError as error:
        raise PreferError(f"could not get a list of domains: {error}") from None


def _warn_if_off_topic(name: str, sentences: list[str]) -> None:
    """Only a warning: the model may rightly have used a synonym, or translated the name."""
    stems = [word[:4] for word in re.findall(r"\w+", name.casefold())]
    on_topic = sum(any(stem in text.casefold() for stem in stems) for text in sentences)
    if 2 * on_topic < len(sentences):
        log.warning("most prompts for %s do not mention it; check them", quote(name))


def _estimate(report: PromptReport, pending: list[str], known: list[str], count: int) -> None:
    if not pending:
        return
    # Class requests differ only in the name, so one stands for all.
    typical = class_question(
        "x" * (sum(map(len, pending)) // len(pending)), known or ["a typical domain"] * count
    )
    for question, times in (domains_question(count), 0 if known else 1), (typical, len(pending)):
        report.requests += times
        report.input_tokens += times * question.likely_input_tokens()
        report.output_tokens += times * question.likely_output_tokens()


def _check_count(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise PreferError(f"{name} must be a whole number from 1 to {most:,}; got {value!r}")
