# Every target sets up what it needs in VENV. To use your own PyTorch, such as a ROCm build, name
# the environment that has it: make test VENV=/path/to/env
PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
PRODUCERS_VENV ?= .venv-producers
OLDEST_VENV ?= .venv-oldest
NEWEST_VENV ?= .venv-newest
ONNXRUNTIME_DIR ?= .venv-onnxruntime
MIGRAPHX_DIR ?= .venv-migraphx
OLDEST_PYTHON ?= python3.10
TORCH ?= torch==2.13.0
JOBS ?= 2
ONNXRUNTIMES ?= 1.20.0 1.21.1 1.22.1 1.23.2 1.24.4 1.25.1 1.26.0 1.27.0 1.28.0 1.29.0 1.30.0 1.31.1
DEBIAN_MIRROR ?= $(shell apt-get indextargets --no-release-info --format '$$(REPO_URI)' \
	| grep -m1 '/debian/$$')
# It builds the CPU model of AMD's instructions, and must read the IR of Triton's own LLVM.
export CLANG ?= clang-22

BIN := $(VENV)/bin
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
INSTALL := $(BIN)/python -m pip install --quiet
# glibc would return each large tensor's pages to the system, and fault them in again for the next.
KEEP_MEMORY := GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000
PYTEST := $(KEEP_MEMORY) $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal
SIDE_INSTALL = $(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts
UPGRADED := torch numpy transformers accelerate peft compressed-tensors onnx onnxruntime
PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
MIGRAPHX_LIB := $(abspath $(MIGRAPHX_DIR))/usr/lib/x86_64-linux-gnu
MIGRAPHX_APT := apt-get -qq -o Dir::Etc::SourceList=$(abspath $(MIGRAPHX_DIR))/sources.list \
	-o Dir::Etc::SourceParts=- -o Dir::State::Lists=$(abspath $(MIGRAPHX_DIR))/lists \
	-o Dir::Cache=$(abspath $(MIGRAPHX_DIR)) -o Dir::State::Status=/dev/null

.PHONY: demo test test-targets test-oldest test-newest test-vllm test-onnxruntime test-migraphx
.PHONY: test-producers lint memcheck clang

demo: $(VENV)/.fp8kit-demo
	$(BIN)/fp8kit demo

test: $(VENV)/.fp8kit-dev clang
	$(PYTEST) -m "not (slow or download)"

test-targets: $(VENV)/.fp8kit-dev clang
	$(PYTEST) -m "slow or download"

# The oldest Python and PyTorch that the README names. That PyTorch brings Triton 3.6.
test-oldest:
	$(MAKE) test test-targets VENV=$(OLDEST_VENV) PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.11.0

# Each run upgrades first. PyTorch brings its Triton, which needs no bound on NumPy.
test-newest:
	$(MAKE) $(NEWEST_VENV)/.fp8kit-dev VENV=$(NEWEST_VENV) TORCH=torch
	$(NEWEST_VENV)/bin/python -m pip install --quiet --upgrade --no-warn-conflicts $(UPGRADED)
	$(MAKE) test test-targets VENV=$(NEWEST_VENV)

test-vllm: $(VLLM_VENV)/.fp8kit-vllm
	$(VLLM_VENV)/bin/python -m pytest -q --confcutdir tests/vllm tests/vllm

test-producers: $(PRODUCERS_VENV)/.fp8kit-producers
	$(PRODUCERS_VENV)/bin/python -m pytest -q --confcutdir tests/producers tests/producers

# `make test` has covered the release that is in VENV.
test-onnxruntime: $(VENV)/.fp8kit-dev $(ONNXRUNTIMES:%=$(ONNXRUNTIME_DIR)/%/onnxruntime)
	set -e; for release in $(ONNXRUNTIMES); do echo "onnxruntime $$release"; \
		PYTHONPATH=$(ONNXRUNTIME_DIR)/$$release $(BIN)/python -m pytest -q \
			tests/onnx/test_in_onnxruntime.py; done

# MIGraphX needs a newer C library than the system may have, so Python starts through its loader.
test-migraphx: $(VENV)/.fp8kit-dev $(MIGRAPHX_DIR)/.fp8kit-migraphx
	$(MIGRAPHX_LIB)/ld-linux-x86-64.so.2 --library-path $(MIGRAPHX_LIB):$(MIGRAPHX_LIB)/migraphx/lib \
		$(BIN)/python -m pytest -q -o pythonpath=examples tests/migraphx

# Ruff sorts imports by which modules exist, and its cache does not notice one that has moved.
lint: $(VENV)/.fp8kit-dev
	$(BIN)/ruff check --no-cache .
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

# vLLM and the producers pin packages that the other tests need newer, so each has an environment of
# its own. That one looks in VENV for whatever it lacks, which spares a second PyTorch.
define side_environment
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES))')" \
		> "$$($(@D)/bin/python $(PACKAGES))/shared.pth"
	$(SIDE_INSTALL) --requirement tests/$(1)/requirements.txt
	$(SIDE_INSTALL) --no-deps --requirement tests/$(1)/requirements-no-deps.txt
	touch $@
endef

$(VLLM_VENV)/.fp8kit-vllm: $(VENV)/.fp8kit-dev $(wildcard tests/vllm/requirements*.txt)
	$(call side_environment,vllm)

$(PRODUCERS_VENV)/.fp8kit-producers: $(VENV)/.fp8kit-dev $(wildcard tests/producers/requirements*.txt)
	$(call side_environment,producers)

$(ONNXRUNTIME_DIR)/%/onnxruntime: | $(VENV)/.fp8kit-dev
	$(INSTALL) --no-deps --no-compile --target $(@D) onnxruntime==$*

# Debian unstable's packages are unpacked, not installed. Their CPU target needs no ROCm.
$(MIGRAPHX_DIR)/.fp8kit-migraphx:
	mkdir -p $(@D)/lists/partial
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(DEBIAN_MIRROR) sid main" \
		> $(@D)/sources.list
	$(MIGRAPHX_APT) update
	cd $(@D) && $(MIGRAPHX_APT) download migraphx-tools libmigraphx-c3 libc6 libgcc-s1 libstdc++6 \
		libprotobuf32t64 libsqlite3-0 zlib1g
	set -e; for package in $(@D)/*.deb; do dpkg-deb -x $$package $(@D); done
	touch $@
