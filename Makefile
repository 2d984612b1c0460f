PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --editable ".$(EXTRAS)"
# Test files run side by side, and the threads of OpenBLAS would spin against each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Packages are compiled as they are first imported, which the tests' many subprocesses must keep.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-all test-core lint constraints

demo: .venv/.core
	$(BIN)/cbm demo

test: .venv/.all
	$(PYTEST) -m "not slow"

test-slow: .venv/.all
	$(PYTEST) -m slow

test-all: .venv/.all
	$(PYTEST)

# Without PyTorch: the tests of `embed` and `annotate` skip.
test-core: .venv/.dev
	$(PYTEST) -m "not slow"

docs: .venv/.docs
	$(BIN)/mkdocs build

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Adds what pyproject.toml newly needs. With UPGRADE=--upgrade it renews every version.
constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --output-file constraints.txt $(UPGRADE) --quiet \
	  --extra dev --extra docs --extra cub --extra tfds --extra onnx --extra serve \
	  --universal --python-version 3.11 --no-annotate --custom-compile-command "make constraints"

# The TPU compiler, for the tests that use it. JAX would look for a TPU if it were on the path.
.venv/libtpu: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ libtpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.dev: EXTRAS := [dev]
.venv/.docs: EXTRAS := [docs]
.venv/.all: EXTRAS := [dev,docs,precompute,cub,tfds,onnx,serve]
# The known versions may lack a build for this machine, or clash with a constraint of its own pip.
.venv/.core .venv/.dev .venv/.docs .venv/.all: pyproject.toml constraints.txt $(wildcard cbm_jax/solver/native/*.[ch]) | $(BIN)/python
	@echo "Installing .$(EXTRAS) into .venv, with the versions in constraints.txt"
	@$(INSTALL) --constraint constraints.txt || { \
	  echo "The versions in constraints.txt could not be installed, so pip now chooses its own." >&2; \
	  $(INSTALL); }
	@touch $@
