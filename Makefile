PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench gpu-check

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

bench: .venv/.bench
	$(BIN)/python -m bench $(ARGS)

# It installs nothing, so that it runs wherever torch, triton and numpy are.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.kernels.gpu_check $(ARGS)

# One stamp for each extra in pyproject.toml.
.venv/.train .venv/.dev .venv/.bench: .venv/.%: pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
