PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard plugins/cpu/native/*)

.PHONY: conform test lint

conform: .venv/installed
	$(BIN)/opdock conform

test: .venv/installed
	$(BIN)/pytest

lint: .venv/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter %.c %.h,$(NATIVE))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Editable, so only a change to the C or to the packaging needs another install.
.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/linters: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
