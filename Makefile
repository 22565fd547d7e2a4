PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo install test lint

demo: $(INSTALLED)
	$(BIN)/kernelarc optimize demo --budget 75s --out campaigns/demo-$$(date +%Y%m%d-%H%M%S)

# One worker more than two cores, since tests often wait.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for file in src/kernelarc/problem/bundled/*-*/reference.py; do $(BIN)/mypy $$file || exit; done
	$(BIN)/lint-imports

install: $(INSTALLED)

# Pip would compile on one core, and much that is never imported.
UNUSED := /tests/|/pip/|/testing/_internal/|/transformers/models/|/ray/(rllib|data|serve|train|tune|llm)/
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 -x '$(UNUSED)' .venv/lib src || true  # a few files are for newer Pythons
	touch $@
