PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-core lint

demo: .venv/.core
	$(BIN)/cbm demo

test: .venv/.all
	$(BIN)/pytest

# Without PyTorch: the tests of `embed` and `annotate` skip.
test-core: .venv/.dev
	$(BIN)/pytest

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.dev: EXTRAS := [dev]
.venv/.all: EXTRAS := [dev,precompute,cub,tfds]
.venv/.core .venv/.dev .venv/.all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRAS)"
	@touch $@
