# Each target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With one version of each package, pip has nothing to search. `make CONSTRAINTS=` leaves the choice to pip.
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install $(addprefix --constraint ,$(CONSTRAINTS))
OLDEST_PYTHON := 3.10
FLOOR := $(VENV)/floor
# Only slow tests call MLflow, W&B and ONNX.
EXTRAS_TESTS := tests/tracking tests/tools/test_export.py tests/models/test_hf.py

.PHONY: demo test test-slow test-floor lint docs constraints

demo: $(VENV)/.has-core
	$(BIN)/easyfl-ext run algorithm=mas

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto --dist worksteal -m "not slow"

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# The tests on the oldest Python and the oldest versions that pyproject.toml allows.
test-floor: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(OLDEST_PYTHON) $(FLOOR)
	$(BIN)/uv pip install --python $(FLOOR) --resolution lowest-direct --editable . -r pyproject.toml --extra test --extra ray
	$(FLOOR)/bin/pytest -n auto --dist worksteal -m "not slow"
	$(FLOOR)/bin/pytest -n 2 --dist worksteal -m slow $(EXTRAS_TESTS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build

# Fits the pins to pyproject.toml. With UPGRADE=1 it also takes the newest versions.
constraints: | $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version $(OLDEST_PYTHON) --no-annotate --quiet \
		$(if $(UPGRADE),--upgrade) --custom-compile-command "make constraints" --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install uv

$(VENV)/.has-core: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
