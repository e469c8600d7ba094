import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests import simulator

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
DRIVER = simulator.install() if simulator.ARCHITECTURE else None

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the evaluation data is not beside this checkout")
    return SHARED_DATA


@pytest.fixture
def set_switch():
    """Sets one of `torch.backends`' switches for this test. monkeypatch would try to delete it."""
    with ExitStack() as undo:

        def set_switch(owner, name, value):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        yield set_switch


def pytest_terminal_summary(terminalreporter):
    if DRIVER and DRIVER.launched:
        terminalreporter.write_line(f"Simulated kernels: {' '.join(sorted(DRIVER.launched))}")
    if not simulator.COMPILER:
        terminalreporter.write_line(f"Skipped: {simulator.needs_compiler.kwargs['reason']}")
