# Every target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-thorough lint docs package bench

demo: $(VENV)/has-examples
	@$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not thorough"

test-thorough: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m thorough

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict
	@echo "open site/index.html"

package: $(VENV)/has-package
	$(BIN)/python tests/jobs/package.py $(OPTIONS)

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/peak.py
	$(BIN)/python benchmarks/end_to_end.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/xla.py
	$(BIN)/python benchmarks/sparse.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
