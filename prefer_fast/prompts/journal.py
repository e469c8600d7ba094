"""The prompt file as a run writes it: one line an answer, so that a killed run can go on."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.prompts.files import FORMAT, VERSION, parse_prompts
from prefer_fast.runtime.files import PathLike, check_writable, lock, read_text

_HEADER_START = json.dumps({"format": FORMAT})[:-1]


class Journal:
    """What a prompt file holds so far. Reading it changes nothing."""

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        self._file: BinaryIO | None = None
        self.domains: list[str] = []
        self.labels: set[str] = set()
        check_writable(path)
        if self._path.exists() and not self._path.is_file():
            raise PreferError(f"cannot write {path}: a run needs a plain file to resume from")
        self._read()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Take the file for this run, and drop any line that an earlier one left unfinished."""
        with self._path.open("ab", buffering=0) as self._file:
            lock(self._file.fileno(), self._path)  # two runs would pay for every answer twice
            self._read()  # another run may have written to it before the lock
            self._file.truncate(self._path.stat().st_size - self._torn_bytes)
            if self._lacks_newline:
                self._file.write(b"\n")
            try:
                yield
            finally:
                if not self._path.stat().st_size:
                    self._file.close()
                    self._path.unlink()

    def add_domains(self, domains: list[str]) -> None:
        self._append({"format": FORMAT, "version": VERSION, "domains": domains})
        self.domains = domains

    def add_class(self, label: str, prompts: list[str], model: str) -> None:
        self._append({"label": label, "prompts": prompts, "model": model})

    def _append(self, record: dict[str, object]) -> None:
        assert self._file is not None
        line = memoryview(f"{json.dumps(record)}\n".encode())  # ASCII: a cut splits no character
        try:
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise PreferError(f"cannot write {self._path}: {error.strerror}") from error

    def _read(self) -> None:
        limits.check_file_size(self._path, limits.MAX_PROMPT_FILE_BYTES)
        text = read_text(self._path) if self._path.exists() else ""
        if not _HEADER_START.startswith(text[: len(_HEADER_START)]):
            raise PreferError(
                f"{self._path} exists and is not from `prefer-fast prompts`; choose another name"
            )
        last_line = text[text.rfind("\n") + 1 :]
        torn = "" if _is_json(last_line) else last_line
        self._torn_bytes = len(torn.encode())
        self._lacks_newline = last_line != torn

        whole = text.removesuffix(torn)
        stored = parse_prompts(whole, self._path)
        domains = stored.header.get("domains", [])
        is_list = isinstance(domains, list) and all(isinstance(one, str) for one in domains)
        if whole and not (domains and is_list):
            raise PreferError(f"{self._path}: its first line has no list of domains")
        self.domains = domains
        self.labels = {label for label, sentences in stored.sentences.items() if sentences}


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
