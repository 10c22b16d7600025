PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
READY := .venv/.ready
# Two workers, with one thread each.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo quick test lint docs device

demo: export LOCAS_HOME := $(CURDIR)/.demo
demo: $(READY)
	rm -rf .demo
	$(BIN)/python examples/demo.py $(SEED)
	@echo; echo 'Ask it more: LOCAS_HOME=.demo $(BIN)/locas chat vessaly'

quick: $(READY)
	$(PYTEST) -m "not slow"

test: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python docs/make_reference.py

# Installs nothing. It uses .venv if there is one, and otherwise the packages that $(PYTHON) has.
device:
	@PYTHONPATH="src:$$PYTHONPATH" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m locas.evals.device $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps lm-eval # it holds back chardet
	touch $@
