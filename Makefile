PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests run on. The package itself accepts a range.
TORCH ?= torch==2.13.0
# The tests run these packers from their source archives: neither installs beside this Transformers and torch.
PACKERS := autoawq==0.2.9 gptqmodel==7.7.0

.PHONY: demo test lint test-real

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not real"

# Downloads Granite (2.7 GB) and trains it.
test-real: $(VENV)/.dev
	$(BIN)/pytest -q -m real

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	$(BIN)/pip install -q wheel "setuptools>=77"
	$(BIN)/pip download -q --no-deps --no-build-isolation -d $(VENV)/packers $(PACKERS)
	touch $@
