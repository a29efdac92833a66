PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-all lint

demo: $(INSTALLED)
	$(BIN)/sharktank-like build HuggingFaceTB/SmolLM2-135M-Instruct -o out/smollm2

test: $(INSTALLED)-dev
	$(BIN)/pytest -m "not slow"

test-all: $(INSTALLED)-dev
	$(BIN)/pytest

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
