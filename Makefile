# Each target sets up what it needs in .venv. Python 3.11 or newer is all that has to be there.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE  # without cached bytecode, every import of torch compiles it again

.PHONY: demo test test-slow lint notebooks bundle

demo: .venv/.runtime  # train, pause, resume and predict on the built-in sample
	rm -rf runs/demo
	$(BIN)/python -m kitlib demo --out runs/demo

test: .venv/.dev  # the everyday tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 -m "not slow" $(ARGS)

test-slow: .venv/.dev  # real kernels, several processes, training to a score
	$(BIN)/python -m pytest -q -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: .venv/.dev  # after editing one half of a pair, update the other
	$(BIN)/jupytext --sync notebooks/*.py

bundle:  # the notebooks to import into Kaggle; this needs nothing installed
	$(PYTHON) -m kitlib bundle --out dist/kaggle

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11+: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.runtime: requirements.txt pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: requirements-dev.txt .venv/.runtime
	$(INSTALL) -r requirements-dev.txt
	touch $@
