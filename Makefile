PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint

demo: export LOCAS_HOME := $(CURDIR)/.demo
demo: $(READY)
	rm -rf .demo
	$(BIN)/locas read lighthouse examples/lighthouse.txt
	@echo "\nThe keeper's next pages, which it has not read: without the memory, then with it."
	$(BIN)/locas score examples/lighthouse-sequel.txt
	$(BIN)/locas score examples/lighthouse-sequel.txt --memory lighthouse
	$(BIN)/locas show lighthouse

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
