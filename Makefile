PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint

demo: export LOCAS_HOME := $(CURDIR)/.demo
demo: $(READY)
	rm -rf .demo
	$(BIN)/python examples/demo.py
	@echo; echo 'Ask it more: LOCAS_HOME=.demo $(BIN)/locas chat vessaly'

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
