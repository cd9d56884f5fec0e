# Each target builds the virtual environment that it needs.
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
ALSO ?=
PYTEST_FLAGS ?= -q -n auto --maxprocesses 4 --dist loadfile
BIN := $(VENV)/bin

# With no card to find, JAX's CUDA plugin fails as it starts.
ifeq ($(wildcard /dev/nvidiactl /dev/dxg),)
demo bench: export JAX_PLATFORMS ?= cpu
endif

.PHONY: demo test lint bench

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	mkdir -p build
	set -o pipefail; $(BIN)/python -m benchmarks $(ARGS) | tee build/timings.md
	$(BIN)/python -m benchmarks.chart build/timings.md build/speed.svg

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(ALSO)
	touch $@

include gpu.mk
