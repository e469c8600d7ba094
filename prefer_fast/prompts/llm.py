"""Asking an OpenAI-compatible server one question, and sorting out what can go wrong."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

import openai

from prefer_fast import limits
from prefer_fast.errors import PreferError, first_line
from prefer_fast.labels.vocabulary import is_unicode
from prefer_fast.output import terminal_text
from prefer_fast.prompts.instructions import NoAnswerError, Question

ATTEMPTS = 3  # for a bad answer
HTTP_RETRIES = 5  # by the SDK, for rate limits, 5xx and lost connections; it honours Retry-After
_OUTAGES_IN_A_ROW = 10
_REASONING_TOKENS = 2_000

_NO_QUOTA = ("insufficient_quota", "spend_limit_exceeded", "credit_balance_exhausted")
_FATAL_STATUSES = {
    401: "rejected the API key",
    402: "says that the quota is used up",
    403: "denied access",
    404: "does not know this model or path",
}


class _CutOffError(NoAnswerError):
    pass


class Llm:
    """A client that counts what it spends. A PreferError from it means: stop the whole run."""

    def __init__(
        self, model: str, base_url: str | None, api_key: str | None, max_tokens: int | None
    ) -> None:
        base_url = base_url or os.environ.get("OPENAI_BASE_URL") or None
        self._key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not self._key and base_url is None:
            raise PreferError("set OPENAI_API_KEY, or give the base URL of a server of your own")
        if not (self._key.isascii() and self._key.isprintable()):
            raise PreferError("the API key has characters that no key has; copy it again")
        if base_url is not None:
            _check_url(base_url)
        self._client = openai.AsyncOpenAI(
            api_key=self._key or "none",  # local servers need none, but the SDK wants one
            base_url=base_url,
            max_retries=HTTP_RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"response": [_mark_no_quota]}),
        )
        self._server = self._client.base_url.netloc.decode()  # without any user or password
        self.model, self._max_tokens = model, max_tokens
        self._limit_name = "max_completion_tokens"
        self._outages = 0
        self.requests = self.input_tokens = self.output_tokens = 0

    async def aclose(self) -> None:
        await self._client.close()

    async def ask(self, question: Question) -> list[str]:
        """Exactly `question.count` different strings. A bad answer is asked for again."""
        budget = self._max_tokens or _REASONING_TOKENS + 3 * question.likely_output_tokens()
        for _ in range(ATTEMPTS):
            completion = await self._complete(question, budget)
            try:
                return _answer(completion, question)
            except NoAnswerError as error:
                fault = str(error)
                if isinstance(error, _CutOffError):
                    budget = self._max_tokens or 2 * budget
        raise NoAnswerError(self._shown(f"after {ATTEMPTS} attempts, {fault}"))

    async def _complete(self, question: Question, budget: int) -> object:
        limit_name = self._limit_name
        arguments = {"model": self.model, limit_name: budget, **question.request()}
        try:
            completion = await self._client.chat.completions.create(**arguments)
        except json.JSONDecodeError:
            completion = None
        except openai.APIError as error:
            rejected = getattr(error, "status_code", None) in (400, 422)
            if rejected and limit_name != "max_tokens" and limit_name in str(error.body):
                self._limit_name = "max_tokens"  # the only name that older servers know
                return await self._complete(question, budget)
            raise self._explain(error) from None  # the SDK's error may quote the key
        self._outages = 0
        self.requests += 1
        usage = getattr(completion, "usage", None)
        self.input_tokens += getattr(usage, "prompt_tokens", None) or 0
        self.output_tokens += getattr(usage, "completion_tokens", None) or 0
        return completion

    def _explain(self, error: openai.APIError) -> Exception:
        if isinstance(error, openai.APIStatusError):
            status = error.status_code
            said = error.body.get("message") if isinstance(error.body, dict) else None
            detail = f"(HTTP {status}: {self._shown(str(said or error.message))})"
            if fatal := _FATAL_STATUSES.get(402 if _is_no_quota(str(error.body)) else status):
                return PreferError(f"{self._server} {fatal} {detail}")
            fault = f"{self._server} turned the request down {detail}"
            if status < 500 and status != 429:
                return NoAnswerError(fault)
        else:
            fault = f"{self._server} did not answer ({self._shown(first_line(error))})"
        self._outages += 1
        if self._outages >= _OUTAGES_IN_A_ROW:
            return PreferError(f"{self._outages} requests failed in a row: {fault}")
        return NoAnswerError(fault)

    def _shown(self, text: str) -> str:
        """A server's words as one short line, without the key, which some servers echo."""
        if self._key:
            text = text.replace(self._key, "[key]")
        return terminal_text(" ".join(text.split())[:300])


def _check_url(base_url: str) -> None:
    try:
        parts = urlsplit(base_url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and base_url.isprintable()):
        raise PreferError("the base URL should look like http://127.0.0.1:8080/v1")


def _is_no_quota(body: str) -> bool:
    return any(code in body for code in _NO_QUOTA)


async def _mark_no_quota(response: Any) -> None:
    """An empty quota comes as a 429, which the SDK would retry as if it were a rate limit."""
    if response.status_code == 429:
        await response.aread()
        if _is_no_quota(response.text):
            response.headers["x-should-retry"] = "false"


def _answer(completion: Any, question: Question) -> list[str]:
    try:
        choice = completion.choices[0]
        content, refusal = choice.message.content, choice.message.refusal
    except (AttributeError, LookupError, TypeError):
        raise NoAnswerError("the reply was not a chat completion") from None
    if refusal or choice.finish_reason == "content_filter":
        raise NoAnswerError(f"the model refused: {refusal or 'content filter'}")
    if choice.finish_reason == "length":
        raise _CutOffError("the answer was cut off at the token limit")
    try:
        items = json.loads(content)[question.key]
    except (ValueError, LookupError, TypeError, RecursionError):
        items = None
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise NoAnswerError("the answer was not the JSON asked for")

    texts = [" ".join(item.split()) for item in items]
    if len(texts) != question.count:
        raise NoAnswerError(f"the answer had {len(texts)} {question.key}, not {question.count}")
    if not all(0 < len(t) <= limits.MAX_PROMPT_CHARACTERS and is_unicode(t) for t in texts):
        raise NoAnswerError(f"one of the {question.key} was empty, too long or garbled")
    if len(set(map(str.casefold, texts))) != len(texts):
        raise NoAnswerError(f"the answer repeated one of its {question.key}")
    return texts
