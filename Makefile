PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal --durations=15

.PHONY: demo test test-long test-install surface docs lint bench

demo: $(VENV)/.base
	$(BIN)/mlrun train conf=digits_mlp

# Compiled first, or where PYTHONDONTWRITEBYTECODE is set each command that a test starts would compile it again.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(PYTEST)

# Full accuracy runs, and many more kills than `make test` has time for.
test-long: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) -m long --ignore tests/release

# Fresh environments: each way of installing, the lowest versions, and the interpreters in MLRUN_TEST_PYTHONS.
test-install: $(VENV)/.dev
	$(PYTEST) -m long tests/release

# After changing a public name, a flag, a config key or its description.
surface: $(VENV)/.dev
	$(BIN)/python tests/release/surface.py
	$(BIN)/python docs/reference.py

# The manual as a site with search, in build/docs/site.
docs: $(VENV)/.docs
	$(BIN)/python docs/reference.py
	$(BIN)/python docs/build_site.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	for name in peers scale command gradcheck sweep data stochastic popxl_counts results tables intervals; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps timm  # without torchvision, whose builds do not load beside a CPU-only torch
	touch $@
