PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format benchmark gpu check-install

demo: .venv/installed
	$(BIN)/python examples/classify_folder.py

# Two workers with a thread each beat one with two: most tests spend their time in Python.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --benchmark-disable

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.end_to_end

# For a GPU host that has torch, triton, numpy and pytest, and no way to install more.
gpu:
	$(PYTHON) -m pytest -q tests/ops --ignore tests/ops/test_compiled_kernels.py
	$(PYTHON) -m benchmarks.throughput

check-install: .venv/installed
	bash .ci/check-install

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
