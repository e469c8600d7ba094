import threading

import pytest

from tests.prompts.server import Server


@pytest.fixture
def server(monkeypatch):
    """Also the default base URL, so that no test can reach any other host."""
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        yield running
        running.closing.set()
        running.shutdown()
