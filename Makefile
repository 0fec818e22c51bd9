# Each target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With one version of each package, pip has nothing to search. `make CONSTRAINTS=` leaves the choice to pip.
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install $(addprefix --constraint ,$(CONSTRAINTS))
OLDEST_PYTHON := 3.10
FLOOR := $(VENV)/floor
INSTALL_FLOOR := $(BIN)/uv pip install --python $(FLOOR) --resolution lowest-direct --editable . -r pyproject.toml --extra test --extra ray

.PHONY: demo test test-slow test-floor lint docs constraints

demo: $(VENV)/.has-core
	$(BIN)/easyfl-ext run algorithm=mas

# Idle threads would spin on the cores that the other workers need.
test: export OMP_WAIT_POLICY = passive

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto --dist worksteal -m "not slow"

# These start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the package again.
test-slow: $(VENV)/.has-dev
	$(BIN)/python -m compileall -q easyfl_ext
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# On the oldest Python and the oldest versions that pyproject.toml allows: the quick tests, and the slow ones that call
# MLflow, W&B, PEFT and ONNX. ONNX needs a newer torch than the rest, so that comes last.
test-floor: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(OLDEST_PYTHON) $(FLOOR)
	grep -m 1 -o 'torch>=[0-9.]*' pyproject.toml > $(FLOOR)/oldest-torch.txt
	$(INSTALL_FLOOR) --overrides $(FLOOR)/oldest-torch.txt
	$(FLOOR)/bin/pytest -n auto --dist worksteal -m "not slow"
	$(FLOOR)/bin/pytest -n 2 --dist worksteal -m slow tests/tracking tests/models/test_hf.py
	$(INSTALL_FLOOR)
	$(FLOOR)/bin/pytest tests/tools/test_export.py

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
