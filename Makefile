PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
# The tests import little of the large packages, and compiling all of it takes longer than the rest.
INSTALL_LARGE := $(INSTALL) --no-compile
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

oracles: .venv/extra-test .venv/extra-lint .venv/extra-oracles .venv/extra-examples $(PLUGINS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Editable, so only a change to the C or to the packaging needs another install.
.venv/opdock: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# By name, so that pip adds to the installed opdock and does not build its kernels again.
.venv/extra-oracles: PINS := torch==2.13.0
.venv/extra-%: .venv/opdock
	$(INSTALL_LARGE) 'opdock[$*]' $(PINS)
	@touch $@

# Some machines have no Ray or pyopencl. The plugin then has no device, and its tests skip.
.venv/plugin-%: plugins/%/pyproject.toml | .venv/opdock
	@echo "Installing plugins/$*"
	@$(INSTALL_LARGE) --editable plugins/$* || { \
	  echo "Going on without what plugins/$* needs. To try again, remove $@." && \
	  $(INSTALL) --no-deps --editable plugins/$*; }
	@touch $@
