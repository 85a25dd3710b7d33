PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
CORPUS_VENV ?= .venv-corpus

.PHONY: setup demo test test-slow lint matrix bench corpus

setup: $(VENV)/.installed

# torch goes in first, so that nothing else pulls in another build of it.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	mkdir -p build
	$(BIN)/gradtrace paths sample_models/branches.py --from x --to loss
	$(BIN)/gradtrace render sample_models/branches.py -o build/demo.svg

test: setup
	$(BIN)/pytest -n 2 -m "not slow"

# Several ranks, the simulated devices, the fault cases, real libraries, Firefox, the wheel and the manual's examples.
test-slow: setup
	$(BIN)/pytest -n 2 -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each needs its Python on the path. The oldest torch has no build for the newest Python.
matrix:
	$(MAKE) test test-slow VENV=.venv-oldest PYTHON=python3.10 TORCH=torch==2.6.0
	$(MAKE) test test-slow VENV=.venv-newest PYTHON=python3.14 TORCH=torch

bench: setup
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks

# torch is named again, or pip may replace it to suit the newest torchvision.
$(CORPUS_VENV)/.corpus-installed: pyproject.toml
	$(PYTHON) -m venv $(CORPUS_VENV)
	$(CORPUS_VENV)/bin/pip install --quiet "$(TORCH)"
	$(CORPUS_VENV)/bin/pip install --quiet "$(TORCH)" --editable ".[corpus]"
	touch $@

corpus: $(CORPUS_VENV)/.corpus-installed
	$(CORPUS_VENV)/bin/pytest corpus
