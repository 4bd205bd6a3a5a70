# Each target sets up what it needs, in $(VENV). It takes Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
INPUTS := pyproject.toml constraints.txt client/headrace/formats/_kernel.c

.PHONY: demo test lint format faults bench constraints

demo: $(VENV)/.demo
	$(BIN)/headrace demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The power-cut simulation with many more seeds than `test` gives it.
faults: $(VENV)/.dev
	$(BIN)/python -m pytest tests/faults --seeds 300

bench: $(VENV)/.demo
	$(BIN)/headrace bench broker $(ARGS)

# Pins whatever is installed in $(VENV).
constraints:
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Headrace needs Python 3.11 or later; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@
