"""Asking an OpenAI-compatible server one question, and sorting out what can go wrong."""

import json
import os
import re
import threading
from contextlib import suppress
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
_FAILURES_IN_A_ROW = 10
_REASONING_TOKENS = 2_000

_OPENAI_URL = "https://api.openai.com/v1"
_PLAIN_HEADERS = {"accept", "authorization", "content-length", "content-type", "host", "user-agent"}
_FENCE = re.compile(r"\A\s*```(?:json)?|```\s*\Z", re.IGNORECASE)

# Rejections that say nothing of how other classes will fare.
_ABOUT_THE_LABEL = ("content_filter", "content_policy", "invalid_prompt")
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
        self,
        model: str,
        base_url: str | None,
        api_key: str | None,
        max_tokens: int | None,
        timeout: float,
    ) -> None:
        usual_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL
        base_url = base_url or usual_url
        origin = _origin(base_url)
        is_openai = origin[0] == "https" and f".{origin[1]}".endswith(".api.openai.com")
        # What the environment holds for OpenAI must not go to a server that is only tried out.
        self._trusted = is_openai or origin == _origin(usual_url)
        usual_key = os.environ.get("OPENAI_API_KEY", "") if self._trusted else ""
        self._key = (api_key or usual_key).strip()
        if not self._key and is_openai:
            raise PreferError("set OPENAI_API_KEY, or give the base URL of a server of your own")
        if not (self._key.isascii() and self._key.isprintable()):
            raise PreferError("the API key has characters that no key has; copy it again")
        key = self._key or "none"  # local servers need none, but the SDK wants one
        hooks: Any = {
            "request": [] if self._trusted else [_drop_account],
            "response": [_mark_no_quota],
        }
        self._client = openai.OpenAI(
            api_key=key,
            base_url=base_url,
            max_retries=HTTP_RETRIES,
            timeout=openai.Timeout(timeout, connect=min(timeout, 5)),
            # Said outright, or one in OPENAI_CUSTOM_HEADERS would take its place.
            default_headers=None if self._trusted else {"Authorization": f"Bearer {key}"},
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )
        self._server = self._client.base_url.netloc.decode()  # without any user or password
        self.model, self._max_tokens = model, max_tokens
        # OpenAI's newer models refuse the old name, and Ollama ignores the new one.
        names = ["max_completion_tokens", "max_tokens"]
        self._first_name, self._other_name = names if is_openai else names[::-1]
        self._limit_name: str | None = self._first_name
        self._failures = 0
        self._counting = threading.Lock()
        self.requests = self.input_tokens = self.output_tokens = 0

    def close(self) -> None:
        self._client.close()

    def ask(self, question: Question) -> list[str]:
        """Exactly `question.count` different strings. A bad answer is asked for again."""
        budget = self._max_tokens or _REASONING_TOKENS + 3 * question.likely_output_tokens()
        for _ in range(ATTEMPTS):
            completion = self._complete(question, budget)
            try:
                return _answer(completion, question)
            except NoAnswerError as error:
                fault = str(error)
                if isinstance(error, _CutOffError):
                    budget = self._max_tokens or 2 * budget
        raise NoAnswerError(self._shown(f"after {ATTEMPTS} attempts, {fault}"))

    def _complete(self, question: Question, budget: int) -> object:
        limit_name = self._limit_name
        limit = {limit_name: budget} if limit_name else {}
        arguments: dict[str, Any] = {"model": self.model, **limit, **question.request()}
        try:
            completion = self._client.chat.completions.create(**arguments)
        except json.JSONDecodeError:
            completion = None
        except openai.APIError as error:
            said = str(error.body) if getattr(error, "status_code", None) in (400, 422) else ""
            if "context length" in said:
                if limit_name and not self._max_tokens:
                    self._limit_name = None  # vLLM then allows whatever its context has left
                    return self._complete(question, budget)
            elif limit_name == self._first_name and limit_name in said:
                self._limit_name = self._other_name
                return self._complete(question, budget)
            raise self._explain(error) from None  # the SDK's error may quote the key
        usage = getattr(completion, "usage", None)
        with self._counting:
            self._failures = 0
            self.requests += 1
            self.input_tokens += getattr(usage, "prompt_tokens", None) or 0
            self.output_tokens += getattr(usage, "completion_tokens", None) or 0
        return completion

    def _explain(self, error: openai.APIError) -> Exception:
        if isinstance(error, openai.APIStatusError):
            status = error.status_code
            said = error.body.get("message") if isinstance(error.body, dict) else None
            detail = f"(HTTP {status}: {self._shown(str(said or error.message))})"
            if fatal := _FATAL_STATUSES.get(402 if _is_no_quota(str(error.body)) else status):
                if status == 401 and not (self._trusted or self._key):
                    fatal = "wants an API key; give it one with --api-key-env or api_key"
                return PreferError(f"{self._server} {fatal} {detail}")
            fault = f"{self._server} turned the request down {detail}"
            if any(code in str(error.body) for code in _ABOUT_THE_LABEL):
                return NoAnswerError(fault)
        else:
            fault = f"{self._server} did not answer ({self._shown(first_line(error))})"
        with self._counting:
            self._failures += 1
        if self._failures >= _FAILURES_IN_A_ROW:
            return PreferError(f"{self._failures} requests failed in a row: {fault}")
        return NoAnswerError(fault)

    def _shown(self, text: str) -> str:
        """A server's words as one short line, without the key, which some servers echo."""
        if self._key:
            text = text.replace(self._key, "[key]")
        return terminal_text(" ".join(text.split())[:300])


def _origin(url: str) -> tuple[str, str, int]:
    """The scheme, host and port of a base URL, which must be a valid one."""
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        usual_port = {"http": 80, "https": 443}[parts.scheme]
        if parts.hostname and parts.port != 0 and url.isprintable():
            return parts.scheme, parts.hostname, parts.port or usual_port
    raise PreferError("the base URL should look like http://127.0.0.1:8080/v1")


def _drop_account(request: Any) -> None:
    """The SDK adds the organisation, the project and custom headers from the environment."""
    for name in set(request.headers) - _PLAIN_HEADERS:
        del request.headers[name]


def _is_no_quota(body: str) -> bool:
    return any(code in body for code in _NO_QUOTA)


def _mark_no_quota(response: Any) -> None:
    """An empty quota comes as a 429, which the SDK would retry as if it were a rate limit."""
    if response.status_code == 429:
        response.read()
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
        items = json.loads(_FENCE.sub("", content))[question.key]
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
