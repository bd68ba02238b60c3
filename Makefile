PYTHON ?= python3
BIN := .venv/bin
ANY_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: demo test test-slow lint api bench gpu-check gpu-test

demo: .venv/.train
	$(BIN)/fedrf demo

# Building first keeps the parallel workers from waiting for each other.
test: .venv/.dev
	$(BIN)/fedrf info
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m 'slow or ci' $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: .venv/.dev
	$(BIN)/python docs/make_api.py

bench: .venv/.bench
	$(BIN)/python -m bench $(ARGS)

# These two install nothing, so that they run wherever torch, triton and numpy are; the second also needs pytest.
gpu-check:
	$(ANY_PYTHON) -m bench.kernels.gpu_check $(ARGS)

gpu-test:
	$(ANY_PYTHON) -m pytest tests/kernels/gpu tests/kernels/sketch tests/kernels/losses -k triton -m 'not slow' $(ARGS)

# One stamp for each extra in pyproject.toml.
.venv/.train .venv/.dev .venv/.bench: .venv/.%: pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
