# Every target sets up what it needs in VENV. To use your own PyTorch, such as a ROCm build, name
# the environment that has it: make test VENV=/path/to/env
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
JOBS ?= 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint memcheck

demo: $(VENV)/.fp8kit-demo
	$(BIN)/fp8kit demo

test: $(VENV)/.fp8kit-dev
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal

lint: $(VENV)/.fp8kit-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Without the caching allocator each tensor is an allocation of its own, so an overrun shows.
memcheck: $(VENV)/.fp8kit-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(BIN)/python -m pytest -q -m "ragged and (gpu or hopper)"

$(VENV)/.fp8kit-demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[transformers]"
	touch $@

# CPU builds of PyTorch come without Triton, which the tests use to compile and interpret kernels.
$(VENV)/.fp8kit-dev: $(VENV)/.fp8kit-demo
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) "triton==3.6.0"
	$(INSTALL) --editable ".[dev]"
	touch $@
