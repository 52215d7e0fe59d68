PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard plugins/cpu/native/*)
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
KERNELS = $(shell find plugins -type f \( -name '*.[ch]' -o -name '*.cpp' -o -name '*.comp' -o -name '*.glsl' \))

.PHONY: conform test lint

conform: .venv/installed
	$(BIN)/opdock conform

test: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(KERNELS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Editable, so only a change to the C or to the packaging needs another install.
.venv/installed: pyproject.toml $(PLUGINS:=pyproject.toml) $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]' $(PLUGINS:%=--editable %)
	touch $@

.venv/linters: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
