"""Benchmarks. They run from a bare checkout, with nothing installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "kernels"))
