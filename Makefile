PYTHON ?= python3
BIN := .venv/bin
# The tests import little of most packages, and compiling all of it takes longer than the rest.
INSTALL := $(BIN)/pip install --quiet --no-compile
# Installing the build tools anew for each plugin would take longer than building it.
INSTALL_PLUGIN := $(INSTALL) --no-build-isolation --check-build-dependencies
NATIVE := $(wildcard plugins/cpu/native/* framework/opdock/include/*)
PLUGINS := $(patsubst plugins/%/pyproject.toml,.venv/plugin-%,$(wildcard plugins/*/pyproject.toml))
KERNELS = $(shell find plugins conformance/opdock_conformance framework/tests framework/opdock/include/opdock.h \
  -type f \( -name '*.[ch]' -o -name '*.cpp' -o -name '*.comp' -o -name '*.glsl' \))
MARKERS := not slow

# The tests start the command hundreds of times, and each start would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: conform test test-all lint oracles
.NOTPARALLEL:

conform: .venv/opdock $(PLUGINS)
	$(BIN)/opdock conform

# The tests run side by side, so a library's own threads would only spin. A third worker keeps two
# cores busy while a test waits for a server or a timeout.
test: .venv/extra-test $(PLUGINS)
	OPENBLAS_NUM_THREADS=1 LP_NUM_THREADS=1 POCL_CPU_MAX_CU_COUNT=1 \
	  $(BIN)/pytest -m '$(MARKERS)' --numprocesses 3 --dist worksteal

test-all:
	.ci/run --all

lint: .venv/extra-test .venv/extra-lint $(PLUGINS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(KERNELS)

oracles: .venv/extras $(PLUGINS)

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

.venv/extras: .venv/opdock
	$(INSTALL) 'opdock[test,lint,oracles,examples]' torch==2.13.0
	@touch $@ .venv/extra-test .venv/extra-lint

.venv/hatchling: | $(BIN)/pip
	$(INSTALL) hatchling editables
	@touch $@

# Some machines have no Ray or pyopencl. The plugin then has no device, and its tests skip.
.venv/plugin-%: plugins/%/pyproject.toml | .venv/opdock .venv/hatchling
	@echo "Installing plugins/$*"
	@$(INSTALL_PLUGIN) --editable plugins/$* || { \
	  echo "Going on without what plugins/$* needs. To try again, remove $@." && \
	  $(INSTALL_PLUGIN) --no-deps --editable plugins/$*; }
	@touch $@
