import signal
import subprocess
import sys
import threading

import pytest
import typer
from typer.testing import CliRunner

from prefer_fast import PreferError
from prefer_fast.cli.prompts import prompts
from prefer_fast.prompts.files import read_prompts
from tests.prompts.server import DOMAINS, failure

PROGRAM = "import typer; from prefer_fast.cli.prompts import prompts; typer.run(prompts)"


@pytest.fixture
def arguments(server, tmp_path):
    (tmp_path / "labels.txt").write_text("dog\ncat\nowl\n")
    files = [str(tmp_path / "labels.txt"), "-o", str(tmp_path / "prompts.jsonl")]
    return [*files, "--base-url", server.url, "--concurrency", "1"]


def invoke(arguments):
    app = typer.Typer()
    app.command()(prompts)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_dry_run(server, arguments):
    assert "Would send 4 requests" in invoke([*arguments, "--dry-run"]).stdout
    assert server.asked == []


def test_the_exit_status_tells_of_failed_classes(server, arguments):
    server.script["cat"] = [failure(400)]
    first, second = invoke(arguments), invoke(arguments)
    assert (first.exit_code, second.exit_code) == (1, 0)
    assert "2 classes written, 0 already stored, 1 failed; 3 requests, 300 tokens" in first.stderr
    assert "1 classes written, 2 already stored, 0 failed" in second.stderr


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_without_paying_twice(server, arguments, tmp_path, how):
    waiting = threading.Event()
    server.script["cat"] = [lambda: waiting.set() or server.hang()]
    # A shell starts background jobs, this suite perhaps among them, with SIGINT ignored.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", f"{listen}; {PROGRAM}", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert waiting.wait(50)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=30)[1]

    assert invoke(arguments).exit_code == 0
    assert server.asked == [DOMAINS, "dog", "cat", "cat", "owl"]
    assert [len(one) for one in read_prompts(tmp_path / "prompts.jsonl").values()] == [30] * 3


def test_a_servers_own_key_comes_from_the_variable_named(server, arguments, monkeypatch):
    with pytest.raises(PreferError, match="must name an environment variable") as refusal:
        invoke([*arguments, "--api-key-env", "sk-typed-by-mistake"])
    assert "sk-typed" not in str(refusal.value)
    monkeypatch.setenv("LOCAL_KEY", "own")
    assert invoke([*arguments, "--api-key-env", "LOCAL_KEY"]).exit_code == 0
    assert server.keys == {"Bearer own"}
