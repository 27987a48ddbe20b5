# Each target makes the virtual environment and builds the libraries in place when it needs them.
# ARGS goes to the command that the target runs: `make test ARGS="-k lrn"`.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
OTHER_TORCH ?= torch==2.14.1
EVERY_TORCH ?= $(addprefix torch==,2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0)
# A CPU build, one for CUDA 12 and one for CUDA 13.
WHEEL_TORCHES ?= $(TORCH) torch==2.10.0 $(OTHER_TORCH)
ONEDNN ?= $(CONDA_PREFIX)

BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet
export PATH := $(BIN):$(PATH)

# A stamp for each torch requirement, and for each of pyproject.toml's dependency groups.
ENVIRONMENT := $(VENV)/.torch-$(firstword $(shell echo '$(TORCH)' | cksum))
group = $(VENV)/.group-$(1)
BUILT := torch_lrn_bn/_ops_cpu.abi3.so
NATIVE_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: help build demo test lint format bench check-installs check-torches gpu-check clean
.PHONY: wheel check-wheel pretrained vision-environment survey check-torchvision bench-models record

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' $(MAKEFILE_LIST) | awk -F'|' '{printf "%-20s%s\n", $$1, $$2}'

$(ENVIRONMENT):
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.torch-*
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --group build '$(TORCH)'
	echo '$(CURDIR)' > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/checkout.pth"
	touch $@

$(call group,%): $(ENVIRONMENT) pyproject.toml
	$(INSTALL) --group $* '$(TORCH)'
	touch $@

# Not `pip install -e`, which compiles every file each time. --force leaves it to ninja to tell
# what is stale. Directories are prerequisites too, so that removing a source file counts.
$(BUILT): $(ENVIRONMENT) setup.py pyproject.toml $(wildcard build_support/*.py) $(shell find csrc)
	@mkdir -p build && echo "Compiling; the compiler's output goes to build/log.txt"
	$(BIN)/python setup.py --quiet egg_info build_ext --inplace --force > build/log.txt \
		|| { cat build/log.txt; exit 1; }
	touch $@

build: $(BUILT) ## Build the native libraries in place

demo: $(BUILT) $(call group,examples) ## Train a small network on handwritten digits
	$(BIN)/python examples/train_classifier.py $(ARGS)

# The workers share the cores, so their idle OpenMP threads must sleep instead of spinning.
test: $(BUILT) $(call group,test) ## Run the tests
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(call group,lint) ## Check style and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_FILES)
	$(BIN)/mypy

format: $(call group,lint) ## Format Python, C++ and CUDA
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE_FILES)

# glibc then keeps freed tensors' memory, so that the kernels are timed and not page faults.
BENCH_SETTINGS = MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 \
	$(if $(ONEDNN),LD_LIBRARY_PATH='$(ONEDNN)/lib')

bench: $(BUILT) $(call group,bench) ## Time the CPU kernels
	$(BENCH_SETTINGS) $(BIN)/python -m benchmarks $(ARGS)

wheel: ## Build one manylinux wheel with the CPU and CUDA kernels into dist/; needs micromamba
	PYTHON='$(PYTHON)' TORCH='$(OTHER_TORCH)' build_support/build_wheel.sh

check-wheel: ## Install that wheel with no compiler in reach, under each of WHEEL_TORCHES
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' OTHER_TORCH='$(WHEEL_TORCHES)' \
		tests/install/check_installs.sh released-wheel

check-installs: ## Install from a wheel, an sdist and git, and test the wheel under OTHER_TORCH
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' OTHER_TORCH='$(OTHER_TORCH)' tests/install/check_installs.sh $(ARGS)

check-torches: ## Test one wheel under each of EVERY_TORCH
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' OTHER_TORCH='$(EVERY_TORCH)' \
		tests/install/check_installs.sh other-torch

# No virtual environment, as a machine with a GPU may have no network.
gpu-check: ## Build, test, sanitize and time the CUDA kernels, with PYTHON's own torch
	PATH="$${PATH#$(BIN):}" $(PYTHON) tests/cuda/gpu_check.py $(ARGS)

pretrained: $(BUILT) $(call group,pretrained) ## Convert a pretrained ResNet from Hugging Face
	$(BIN)/python examples/convert_pretrained.py $(ARGS)

# These get environments of their own: torchvision needs the torch build that it was made for, and
# TensorFlow pins packages that the tests use.
vision-environment: $(BUILT)
	$(MAKE) VENV=$(VENV)-vision TORCH='$(OTHER_TORCH)' $(VENV)-vision/.group-models

survey: vision-environment ## Take public architectures through convert and the backend
	$(VENV)-vision/bin/python -m pytest -q -s tests/survey/check_*.py \
		tests/distributed/test_other_collectives.py $(ARGS)

check-torchvision: vision-environment ## The same for torchvision's alone
	$(VENV)-vision/bin/python -m pytest -q -s tests/survey/check_architectures.py -k torchvision $(ARGS)

# KINETO_LOG_LEVEL keeps the log of the profiler, which measures the peaks, out of the tables.
bench-models: vision-environment ## Time whole models, and measure their memory
	$(BENCH_SETTINGS) KINETO_LOG_LEVEL=6 $(VENV)-vision/bin/python -m benchmarks $(or $(ARGS),models)

record: ## Record TensorFlow's and Keras's results again, for the tests
	$(MAKE) VENV=$(VENV)-record $(VENV)-record/.group-record
	$(VENV)-record/bin/python tests/recorded/record_tensorflow.py
	$(VENV)-record/bin/python tests/recorded/record_keras.py

clean: ## Remove what was built, but not the virtual environment
	rm -rf build dist torch_lrn_bn.egg-info torch_lrn_bn/*.so

.PHONY: test-slow sanitize check-aarch64

test-slow: $(BUILT) $(call group,test) ## Run the tests that need minutes and 10 GB of memory
	$(BIN)/python -m pytest -m "slow and not cuda" $(ARGS)

sanitize: $(call group,test) ## Run the kernel tests under ASan and UBSan
	tests/stress/sanitize.sh $(ARGS)

check-aarch64: ## Cross-compile the portable kernels and check them under qemu-user
	tests/stress/aarch64.sh
