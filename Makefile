PYTHON ?= python3
BIN := .venv/bin
BACKEND ?= interpreter
COMPILER ?= inductor
DEVICE_TYPE ?= cpu
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
SWEEP := PYTHONPATH=tests/support $(BIN)/python tests/sweeps
FORMATTED_CPP := $(wildcard src/torch_lazy/native/*.h src/torch_lazy/native/*.cpp src/torch_lazy/backends/inductor/kernels/*.cpp)

export JAX_PLATFORMS ?= $(DEVICE_TYPE)

.PHONY: demo test pytest lint conformance sweep sweep-edges sweep-samples sweep-programs sweep-alarms \
	sweep-models bench test-slow test-sanitized test-distributed test-install test-simulated-gpu \
	test-triton test-versions gpu-report clean

# Pass options with ARGS, as in: make demo ARGS="--model openai-community/gpt2"
demo: .venv/has-examples
	$(BIN)/python examples/finetune.py $(ARGS)

test: .venv/has-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: .venv/has-dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) $(ARGS)

test-slow: .venv/has-dev
	$(PYTEST) -m slow $(ARGS)

# The native path under AddressSanitizer and UBSan. Its checks of virtual calls need libtorch
# to be built with it too.
test-sanitized: .venv/has-dev
	NATIVE_FLAGS="-g -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all" \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc $(PYTEST) --capture=sys \
		tests/native/test_twins.py tests/native/test_wrapper.py tests/trace tests/device/test_storage.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED_CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

# This and bench take DEVICE_TYPE=cuda.
# As in: make conformance BACKEND=inductor ARGS="--cases 8 --results build/inductor.jsonl"
conformance: .venv/has-testing
	$(BIN)/python -m torch_lazy.testing --backend $(BACKEND) --device-type $(DEVICE_TYPE) $(ARGS)

# Random overlapping writes through Inductor.
sweep: .venv/has-dev
	$(SWEEP)/sweep_writes.py $(ARGS)

# These four take COMPILER=xla. As in: make sweep-edges COMPILER=xla ARGS="--share 0.1"
sweep-edges: .venv/has-dev
	$(SWEEP)/sweep_edges.py --backend $(COMPILER) $(ARGS)

sweep-samples: .venv/has-testing
	$(BIN)/python -m torch_lazy.testing --backend $(COMPILER) --suites ops modules --once $(ARGS)

sweep-programs: .venv/has-dev
	$(SWEEP)/sweep_programs.py --backend $(COMPILER) $(ARGS)

sweep-alarms: .venv/has-dev
	$(SWEEP)/sweep_alarms.py --backend $(COMPILER) $(ARGS)

# Each architecture of transformers and diffusers. As in: make sweep-models ARGS="--backend inductor mixtral"
sweep-models: .venv/has-dev
	$(SWEEP)/sweep_models.py $(ARGS)

# To compare with PyTorch/XLA, name its environment: make bench ARGS="--torch-xla ENV/bin/python"
bench: .venv/has-dev
	$(BIN)/python benchmarks/speed.py --device-type $(DEVICE_TYPE) $(ARGS)
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/warm_up.py
	$(BIN)/python benchmarks/recording.py
	$(BIN)/python benchmarks/host_bound.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/changing_shapes.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/ddp.py

# Two ranks under torchrun, and on each compiler.
test-distributed: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/integrations/distributed_cases.py $(ARGS)

test-simulated-gpu: .venv/has-dev
	TORCH_LAZY_DEVICE_TYPE=cuda $(BIN)/pytest -p simulated_gpu tests/device/cuda_cases.py \
		tests/integrations/nccl_cases.py $(ARGS)

# Inductor's kernels for an H100, in Triton's interpreter. It needs no GPU.
test-triton: build/newest/is-ready
	TORCH_LAZY_DEVICE_TYPE=cuda OMP_NUM_THREADS=1 build/newest/bin/pytest -p simulated_triton \
		tests/device/triton_cases.py $(ARGS)

# On a machine with a GPU. It installs nothing.
gpu-report:
	JAX_PLATFORMS= $(PYTHON) benchmarks/gpu_report.py $(ARGS)

# The quick tests on the oldest and the newest versions that pyproject.toml allows.
test-versions: build/oldest/is-ready build/newest/is-ready
	$(subst $(BIN),build/oldest/bin,$(PYTEST)) $(ARGS)
	$(subst $(BIN),build/newest/bin,$(PYTEST)) $(ARGS)

build/oldest/is-ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv build/oldest
	build/oldest/bin/pip install --quiet --editable ".[dev]" torch==2.11.0 jax==0.10.0
	touch $@

build/newest/is-ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv build/newest
	build/newest/bin/pip install --quiet --editable ".[dev]" "torch==2.14.*" "jax==0.12.*"
	touch $@

# Installs a wheel and a git URL, each into a new environment, and runs them outside the checkout.
test-install:
	PYTHON=$(PYTHON) tests/install.sh

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

clean:
	rm -rf .venv build dist
