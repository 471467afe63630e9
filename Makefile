PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint bench

demo: .venv/.torch
	$(BIN)/samerun demo $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 -m "not engines and not slow" $(ARGS)

test-all: .venv/.engines
	$(BIN)/pytest -n 2 -m "not engines" $(ARGS)
	$(BIN)/pytest -n 2 --dist loadfile -m engines $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("samerun needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# One stamp per extra, so that each is installed once, and again when its requirements change.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	@$(BIN)/python -m compileall -q src
	@touch $@
