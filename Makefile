# Every target sets up what it needs in VENV. To use your own PyTorch, such as a ROCm build, name
# the environment that has it: make test VENV=/path/to/env
PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
OLDEST_VENV ?= .venv-oldest
NEWEST_VENV ?= .venv-newest
OLDEST_PYTHON ?= python3.10
TORCH ?= torch==2.13.0
JOBS ?= 2
# It builds the CPU model of AMD's instructions, and must read the IR of Triton's own LLVM.
export CLANG ?= clang-22

BIN := $(VENV)/bin
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
INSTALL := $(BIN)/python -m pip install --quiet
VLLM_INSTALL := $(VLLM_VENV)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts
UPGRADED := torch numpy transformers accelerate peft compressed-tensors onnx onnxruntime
PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.PHONY: demo test test-oldest test-newest test-vllm lint memcheck clang

demo: $(VENV)/.fp8kit-demo
	$(BIN)/fp8kit demo

test: $(VENV)/.fp8kit-dev clang
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal

# The oldest Python and PyTorch that the README names. That PyTorch brings Triton 3.6.
test-oldest:
	$(MAKE) test VENV=$(OLDEST_VENV) PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.11.0

# Each run upgrades first. PyTorch brings its Triton, which needs no bound on NumPy.
test-newest:
	$(MAKE) $(NEWEST_VENV)/.fp8kit-dev VENV=$(NEWEST_VENV) TORCH=torch
	$(NEWEST_VENV)/bin/python -m pip install --quiet --upgrade --no-warn-conflicts $(UPGRADED)
	$(MAKE) test VENV=$(NEWEST_VENV)

test-vllm: $(VLLM_VENV)/.fp8kit-vllm
	$(VLLM_VENV)/bin/python -m pytest -q tests_vllm

lint: $(VENV)/.fp8kit-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Without the caching allocator each tensor is an allocation of its own, so an overrun shows.
memcheck: $(VENV)/.fp8kit-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(BIN)/python -m pytest -q -m "ragged and (gpu or hopper)"

clang:
	@command -v $(CLANG) >/dev/null || { \
		echo "Installing $(CLANG) with apt. To use one that you have: make test CLANG=/path/to/clang"; \
		$(AS_ROOT) apt-get update -qq && \
		$(AS_ROOT) apt-get install -y -qq --no-install-recommends $(CLANG); }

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

# vLLM pins packages that the other tests need newer, so it has an environment of its own. That one
# looks in VENV for whatever it lacks, which spares a second PyTorch.
$(VLLM_VENV)/.fp8kit-vllm: $(VENV)/.fp8kit-dev $(wildcard tests_vllm/requirements*.txt)
	$(BIN)/python -m venv --without-pip $(VLLM_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES))')" \
		> "$$($(VLLM_VENV)/bin/python $(PACKAGES))/shared.pth"
	$(VLLM_INSTALL) --requirement tests_vllm/requirements.txt
	$(VLLM_INSTALL) --no-deps --requirement tests_vllm/requirements-no-deps.txt
	touch $@
