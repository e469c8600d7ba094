PYTHON ?= python3
BIN := .venv/bin
# Two workers with a thread each beat one with two: most tests spend their time in Python.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --benchmark-disable
KERNEL_TESTS := tests/ops --ignore tests/ops/test_compiled_kernels.py
MAIN_JOB := tests/engine/test_main_job.py

.PHONY: demo test lint format benchmark simulate test-oldest gpu-test gpu-benchmark check-install

demo: .venv/installed
	$(BIN)/python examples/classify_folder.py

test: .venv/installed
	$(PYTEST)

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

# The kernel tests as compiled code, the rest on pretend CUDA, and last the whole job.
simulate: .venv/installed
	SIMULATE=sm_80 $(PYTEST) $(KERNEL_TESTS) tests/simulator/test_simulator.py
	SIMULATE=sm_90 $(PYTEST) $(KERNEL_TESTS) tests/simulator/test_simulator.py
	SIMULATE=sm_90,cuda $(PYTEST) tests/engine tests/evaluation tests/ops/test_head.py \
		tests/ops/test_throughput.py tests/simulator/test_simulator.py \
		--ignore $(MAIN_JOB) --ignore tests/evaluation/test_accuracy.py
	SIMULATE=sm_90,cuda $(BIN)/pytest -q $(MAIN_JOB)

# The oldest torch and Triton that pyproject.toml allows, in an environment of their own.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable ".[dev]" "torch==2.11.*" "triton==3.6.*"
	$(subst $(BIN),.venv-oldest/bin,$(PYTEST))

# These two are for a GPU host that has torch, triton, numpy, pytest and pytest-xdist, and no way
# to install more. Compiling kernels is most of the tests' time, hence the workers.
gpu-test:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 $(KERNEL_TESTS)

gpu-benchmark:
	$(PYTHON) -m benchmarks.throughput

check-install: .venv/installed
	bash .ci/check-install

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
