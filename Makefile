PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
CORPUS_VENV ?= .venv-corpus

.PHONY: setup demo test test-slow test-install test-lowest lint matrix bench corpus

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

# Fresh environments for the wheel and the git URL, in which every example of the manual runs. Commit first.
test-install: setup
	TORCH="$(TORCH)" $(BIN)/pytest tests/installed_manual.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oldest torch has no build for the newest Python.
OLDEST := VENV=.venv-oldest PYTHON=.venv-python3.10/bin/python TORCH=torch==2.6.0
NEWEST := VENV=.venv-newest PYTHON=.venv-python3.14/bin/python TORCH=torch

matrix: .venv-python3.10/bin/python .venv-python3.14/bin/python
	$(MAKE) test test-slow test-lowest $(OLDEST)
	$(MAKE) test test-slow $(NEWEST)

# The Python on the path if there is one that runs, and otherwise conda-forge's.
.venv-python%/bin/python:
	python$* -m venv .venv-python$* || micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-python$*" --channel conda-forge python=$*

# The lowest version of each dependency goes in a folder of its own, since libraries of the dev extra need later ones.
$(VENV)/lowest/.installed: $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-warn-conflicts --target $(@D) \
		$$(sed -n '/^dependencies/,/^]/p;/^notebook/p' pyproject.toml | grep -o '[^" ]*>=[0-9.]*' | sed '/^torch>/d;s/>=/==/')
	touch $@

# These tests use every dependency. transformers refuses the lowest safetensors, and
# the pytest plugin is the later platformdirs'.
LOWEST_TESTS := tests/cli tests/model tests/names tests/report tests/queries tests/pictures/test_pictures.py \
	tests/pictures/test_watched_pictures.py tests/targets/test_models.py tests/targets/test_notebook_targets.py \
	tests/run/test_runner.py

test-lowest: $(VENV)/lowest/.installed
	PYTHONPATH="$(abspath $(VENV))/lowest$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(BIN)/pytest -n 2 -p no:platformdirs -k "not transformers and not gpt2" $(LOWEST_TESTS)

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
