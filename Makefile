# Every target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -rfEs -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all lint docs package bench

demo: $(VENV)/has-examples
	@$(BIN)/python examples/digits.py

# The tests that are quick and need no PyTorch, JAX, IREE, MPI, GPU or network.
test: $(VENV)/has-test
	$(PYTEST) -m "not heavy" $(OPTIONS)

test-all: $(VENV)/has-test-all
	$(PYTEST) $(OPTIONS)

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
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/loops.py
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
