# Each target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint docs

demo: $(VENV)/.has-core
	$(BIN)/easyfl-ext run algorithm=mas

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto --dist worksteal -m "not slow"

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
