PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Each worker compiles the shared bundles for itself, so more than a few would gain little.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all lint

demo: $(INSTALLED)
	$(BIN)/sharktank-like build HuggingFaceTB/SmolLM2-135M-Instruct -o out/smollm2

test: $(INSTALLED)-dev
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)-dev
	$(PYTEST)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(INSTALLED)-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@ $(INSTALLED)
