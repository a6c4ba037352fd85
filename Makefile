# `make demo` and `make test` set up all that they need, in .venv and .tools.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/tensorwell/_kernel/*.[ch])

.PHONY: demo test lint docs check-installs check-release bench services bytecode

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)")

test: $(VENV)/.dev services bytecode
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# Each installs the package in a fresh environment outside the checkout, and uses it there.
check-installs: $(VENV)/.dev
	$(BIN)/python -m tests.release.installs wheel

check-release: $(VENV)/.dev services bytecode
	$(if $(ONLY),,$(BIN)/python -m pytest -q -n 2 --dist loadfile -m release)
	$(BIN)/python -m tests.release.installs $(ONLY)

include benchmarks/bench.mk

services:
	bash .ci/services

# As an ordinary install has it, even where PYTHONDONTWRITEBYTECODE is set.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q src

# One tested release of torch, installed first so that nothing else pulls in another.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	touch $@

$(VENV)/.demo: $(VENV)/.torch $(BUILD_INPUTS)
	$(PIP) --editable '.[torch,digits]'
	touch $@

# Dependency groups came with pip 25.1.
$(VENV)/.dev: $(VENV)/.torch $(BUILD_INPUTS)
	$(PIP) 'pip>=25.1'
	$(PIP) --editable '.[all]' --group dev
	touch $@ $(VENV)/.demo
