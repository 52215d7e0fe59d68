PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
NATIVE := $(wildcard plugins/cpu/native/*)
PLUGINS := $(patsubst plugins/%/pyproject.toml,.venv/plugin-%,$(wildcard plugins/*/pyproject.toml))
KERNELS = $(shell find plugins -type f \( -name '*.[ch]' -o -name '*.cpp' -o -name '*.comp' -o -name '*.glsl' \))

.PHONY: conform test lint
.NOTPARALLEL:

conform: .venv/opdock $(PLUGINS)
	$(BIN)/opdock conform

# A third worker keeps two cores busy while a test waits for a server or a timeout.
test: .venv/extra-test $(PLUGINS)
	$(BIN)/pytest --numprocesses 3 --dist worksteal

lint: .venv/extra-test .venv/extra-lint $(PLUGINS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(KERNELS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Editable, so only a change to the C or to the packaging needs another install.
.venv/opdock: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# By name, so that pip adds to the installed opdock and does not build its kernels again.
.venv/extra-%: .venv/opdock
	$(INSTALL) 'opdock[$*]'
	@touch $@

# Some machines have no Ray or pyopencl. The plugin then has no device, and its tests skip.
.venv/plugin-%: plugins/%/pyproject.toml | .venv/opdock
	@echo "Installing plugins/$*"
	@$(INSTALL) --editable plugins/$* || { \
	  echo "Going on without what plugins/$* needs. To try again, remove $@." && \
	  $(INSTALL) --no-deps --editable plugins/$*; }
	@touch $@
