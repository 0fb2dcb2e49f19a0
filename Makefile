# Each target installs what it needs into .venv on first use. To use an environment of your own
# instead: make test PYTHON=path/to/python

VENV ?= .venv
WORKERS ?= 2

ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
RUNTIME := $(VENV)/.runtime
DEV := $(VENV)/.dev
endif

ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu),gpu)
# Test workers share the card, so none may reserve most of its memory.
test test-slow: export XLA_PYTHON_CLIENT_PREALLOCATE ?= false
else
# The CUDA plugin may be installed, to compile for an H100. JAX must not try to start it.
export JAX_PLATFORMS ?= cpu
endif

.PHONY: demo test test-slow lint bench setup

demo: $(RUNTIME)
	$(PYTHON) -m examples.demo $(ARGS)

test: $(DEV)
	$(PYTHON) -m pytest -n $(WORKERS) $(ARGS)

test-slow: $(DEV)
	$(PYTHON) -m pytest -n $(WORKERS) -m slow $(ARGS)

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(dir $(shell $(PYTHON) -c "import sys; print(sys.executable)"))lint-imports --no-cache
	$(PYTHON) -m mypy

bench: $(DEV)
	$(PYTHON) -m benchmarks $(ARGS)

setup: $(DEV)

$(VENV)/.runtime: pyproject.toml
	scripts/setup-venv $(VENV)
	@touch $@

$(VENV)/.dev: pyproject.toml
	scripts/setup-venv $(VENV) dev
	@touch $@ $(VENV)/.runtime
