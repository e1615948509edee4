PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-install surface lint bench

demo: $(VENV)/.base
	$(BIN)/mlrun train conf=digits_mlp

# Compiled first, or where PYTHONDONTWRITEBYTECODE is set each command that a test starts would compile it again.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist worksteal --durations=15

# Full accuracy runs, and many more kills than `make test` has time for.
test-long: $(VENV)/.dev
	$(BIN)/pytest -m long --ignore tests/release

# Fresh environments: each way of installing, the lowest versions, and the interpreters in MLRUN_TEST_PYTHONS.
test-install: $(VENV)/.dev
	$(BIN)/pytest -m long tests/release

# After adding a public name, a flag or a config key.
surface: $(VENV)/.dev
	$(BIN)/python tests/release/surface.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	for name in peers gradcheck sweep data stochastic popxl_counts results; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps timm  # without torchvision, whose builds do not load beside a CPU-only torch
	touch $@
