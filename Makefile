# Every target sets up what it needs, in .venv. Another Python gets an environment of its own:
# `make test PYTHON=python3.14` uses .venv-3.14.
PYTHON ?= python3
ifeq ($(PYTHON),python3)
VENV := .venv
else
VENV := .venv-$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_python_version())")
endif
BIN := $(VENV)/bin
FUZZ_MINUTES ?= 20

.PHONY: demo test test-slow lint docs fuzz bench test-aarch64 test-cuda-host test-gpu bench-gpu gpu-setup

demo: $(VENV)/.has-base
	$(BIN)/python examples/engine/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-slow: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m slow

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy graphdl backends models
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

fuzz: $(VENV)/.has-test
	end=$$(( $$(date +%s) + 60 * $(FUZZ_MINUTES) )); while [ $$(date +%s) -lt $$end ]; do \
		FUZZ_EXAMPLES=200 $(BIN)/python -m pytest -x tests/fuzz || exit 1; \
	done

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/engine/steps.py
	$(BIN)/python benchmarks/engine/eager.py

test-aarch64: | $(BIN)/python
	tests/support/aarch64.sh $(BIN)/python

# See docs/engine/gpu.md for these three.
test-cuda-host: $(VENV)/.has-cuda-host
	rm -rf build/cuda
	$(BIN)/python -m pytest tests/backends/cuda/check_cupy.py
	GRAPHDL_TEST_DEVICE=cuda-host $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m cuda_host
	PYTHONPATH=tests $(BIN)/python -m support.cuda.nvrtc

# These two download nothing: they take the packages of $(PYTHON) as they are, and add graphdl from build/gpu.
ON_GPU := PYTHONPATH=$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH} OMP_NUM_THREADS=1
GPU_WORKERS ?= 8

gpu-setup:
	rm -rf build/gpu build/lib
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/gpu .
	$(ON_GPU) $(PYTHON) -c "import graphdl as gd; print('1 + 1 on the GPU:', gd.ones(2, device='cuda').sum().item())"

test-gpu: gpu-setup
	$(ON_GPU) GRAPHDL_TEST_DEVICE=cuda $(PYTHON) -m pytest -n $(GPU_WORKERS) --dist worksteal --durations 10 \
		-m "cuda_host or gpu"

bench-gpu: gpu-setup
	$(ON_GPU) $(PYTHON) benchmarks/engine/gpu.py $(WORKLOADS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
