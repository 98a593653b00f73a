PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# .ci/run installs the S3 server there.
export PATH := $(PATH):$(CURDIR)/.servers/bin

.PHONY: demo test test-frameworks test-cuda-torch test-interpreter test-gpu lint bench bytecode clean

demo: $(VENV)/.demo
	$(BIN)/kernelcache demo

# Short tests are handed out by the file. With worksteal, xdist has counted one twice, and crashed.
test: bytecode
	$(BIN)/pytest -q -m "not slow and not gpu" -n auto --dist loadfile $(ARGS)

test-frameworks: bytecode $(VENV)/.frameworks
	$(BIN)/pytest -q -m "slow and not cuda_torch and not gpu" -n auto --dist worksteal $(ARGS)

# These tests give a CUDA build of torch the stand-in GPU. It is not the torch of `frameworks`, so name another VENV.
test-cuda-torch: bytecode $(VENV)/.cuda-tests
	$(BIN)/pytest -q -m "cuda_torch and not gpu" -n auto --dist worksteal $(ARGS)

# For another Python: make test-interpreter PYTHON=python3.14 VENV=.python-3.14/venv
test-interpreter: bytecode $(VENV)/.frameworks
	$(BIN)/pytest -q -m "interpreter and not install and not gpu" -n auto --dist loadfile $(ARGS)

# Tests are handed out one at a time, so that they start in order. Each process takes some of the GPU's memory.
test-gpu: bytecode $(VENV)/.gpu
	$(BIN)/pytest -q -m gpu -n auto --maxprocesses 8 --maxschedchunk 1 $(ARGS)

# Where Python is told to write no bytecode, each of the tests' many processes would compile the package anew.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q kernelcache

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python tools/bench $(ARGS)

clean:
	rm -rf $(VENV) .python-*/ build dist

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

$(VENV)/.frameworks: $(VENV)/.dev
	$(BIN)/pip install --quiet -e '.[frameworks]'
	touch $@

# SGLang pins another torch, and has no wheel for Python 3.14. Its JIT is plain Python, and needs neither.
$(VENV)/.cuda-tests: $(VENV)/.dev
	$(BIN)/uv pip install --quiet --link-mode copy --python $(BIN)/python -e '.[cuda-tests]'
	$(BIN)/uv pip install --quiet --link-mode copy --python $(BIN)/python --python-version 3.13 --no-deps sglang==1.0.1
	touch $@

$(VENV)/.gpu: $(VENV)/.dev
	$(BIN)/pip install --quiet -e '.[cuda13,frameworks]'
	touch $@
