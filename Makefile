PYTHON ?= python3
BIN := .venv/bin

# For test-torch: a release of torch, optionally one of Python, and which tests to run on them.
TORCH ?=
PY ?=
TESTS ?= tests/torch tests/launch tests/compat
OTHER := .venvs/torch-$(TORCH)$(if $(PY),-python-$(PY))

.PHONY: demo test test-all install-torch test-torch lint docs bench

demo: .venv/.torch
	$(BIN)/samerun demo $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 -m "not engines and not slow" $(ARGS)

test-all: test .venv/.engines
	$(BIN)/pytest -n 2 -m "slow and not engines" $(ARGS)
	$(BIN)/pytest -n 2 --dist loadfile -m engines $(ARGS)

install-torch: $(OTHER)/.test

# If .venv has torch, checkpoints also go there and back.
test-torch: install-torch
	$(if $(wildcard .venv/.test .venv/.engines),SAMERUN_OTHER_PYTHON="$(CURDIR)/$(BIN)/python") \
		$(OTHER)/bin/python -m pytest -n 2 -m "not engines" $(TESTS) $(ARGS)

# Outside a git checkout, ruff does not read .gitignore.
lint: .venv/.lint
	$(BIN)/ruff check --extend-exclude .venvs .
	$(BIN)/ruff format --check --extend-exclude .venvs .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On PATH, ruff formats the signatures of the API reference.
docs: .venv/.docs
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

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

# conda-forge has small CPU builds of torch, where PyPI's bring gigabytes of CUDA.
$(OTHER)/.created:
	@test -n "$(TORCH)" || { echo "Name a release of torch: make test-torch TORCH=2.8.0" >&2; exit 1; }
	@command -v micromamba >/dev/null || { echo "make test-torch needs micromamba, to fetch torch from conda-forge. Install it, and put it on PATH." >&2; exit 1; }
	rm -rf "$(OTHER)"
	@micromamba create --yes --quiet --prefix "$(CURDIR)/$(OTHER)" --override-channels --channel conda-forge \
		"python $(if $(PY),$(PY).*,>=3.11)" "pytorch $(TORCH).* cpu*" pip \
		|| { echo "Could not get a CPU build of torch $(TORCH)$(if $(PY), for Python $(PY)) from conda-forge. To list its releases: micromamba search -c conda-forge pytorch-cpu" >&2; exit 1; }
	@touch $@

# The pin keeps pip from replacing a torch that is older than samerun supports.
$(OTHER)/.test: pyproject.toml $(OTHER)/.created
	$(OTHER)/bin/python -m pip install --quiet --editable ".[test]" "torch==$(TORCH).*"
	@$(OTHER)/bin/python -m compileall -q src
	@touch $@
