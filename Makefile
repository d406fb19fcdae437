# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
FUZZ_MINUTES ?= 20

.PHONY: demo test lint fuzz bench

demo: .venv/.has-base
	$(BIN)/python examples/demo.py

test: .venv/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy graphdl backends models

fuzz: .venv/.has-test
	end=$$(( $$(date +%s) + 60 * $(FUZZ_MINUTES) )); while [ $$(date +%s) -lt $$end ]; do \
		FUZZ_EXAMPLES=200 $(BIN)/python -m pytest -x tests/test_random_graphs.py tests/test_state_machine.py || exit 1; \
	done

bench: .venv/.has-bench
	$(BIN)/python benchmarks/steps.py --runs 3

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
