PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find native -type f) setup.py

.PHONY: build lint test

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

.venv/built: .venv/installed $(NATIVE)
	IBPY_WERROR=1 $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

build: .venv/built

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ibpy setup.py $(wildcard native/shim/*.py scripts/*.py scripts/*/*.py examples/*.py)
	$(BIN)/lint-imports
	find native -name '*.[ch]' -not -path 'native/shim/*' | xargs clang-format --dry-run --Werror

test: lint
	$(BIN)/pytest
