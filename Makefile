PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-gpu bench clean

demo: $(VENV)/.demo
	$(BIN)/kernelcache demo

# Where Python is told to write no bytecode, each of the tests' many processes would compile the package anew.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q kernelcache
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.dev
	$(BIN)/pip install --quiet -e '.[cuda13]'
	$(BIN)/pytest -m gpu $(ARGS)

bench: | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python tools/bench $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# NVIDIA's wheels exist for Linux, and the large ones are worth fetching only where there is a driver.
DEMO_EXTRAS = $(shell if nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12'; then echo '[cuda12]'; \
	elif nvidia-smi >/dev/null 2>&1; then echo '[cuda13]'; elif [ "$$(uname)" = Linux ]; then echo '[nvrtc13]'; fi)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.$(DEMO_EXTRAS)'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
