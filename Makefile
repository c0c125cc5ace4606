# Every target first creates .venv and installs what it needs, but for gpu-check on an offline host.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# One thread each, or the workers' threads compete.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --dist=worksteal

.PHONY: demo test test-slow virtual-gpu costs oldest newest sanitize lint format extension \
	benchmark gpu-check install-check clean

# Compiling the CUDA kernels takes minutes, and the demo has no use for them without a GPU.
ifeq ($(shell command -v nvidia-smi),)
demo: export SAFEQ_CUDA_ARCHS ?= none
endif
demo: extension
	$(BIN)/safeq demo $(ARGS)

test: extension
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: extension
	$(PYTEST) -m slow $(ARGS)

virtual-gpu: extension
	$(BIN)/python -m tests.virtual_gpu $(ARGS)

costs: extension
	$(BIN)/python -m tests.costs $(ARGS)

# A few tests on the oldest versions that pyproject.toml declares, or the newest that pip gives.
oldest newest: extension
	.ci/versions $@

# The CUDA kernels on the emulator, under AddressSanitizer. It must load before the C++ library.
sanitize: $(INSTALLED)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 CUDA_VISIBLE_DEVICES= \
	$(PYTEST) --capture=sys -k "cuda or tuning" \
		$(patsubst %,tests/kernels/test_%.py,tiles tuning linear dequantize dropout groups) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Builds safeq._cpu, and safeq._C if nvcc is installed. Only what changed is compiled again.
extension: $(INSTALLED)
	$(BIN)/python setup.py --quiet build_ext --inplace

benchmark: extension
	$(BIN)/python -m benchmarks $(ARGS)

# With wheels in .whl and no .venv, the host is taken to be offline and its Python to have torch.
OFFLINE := $(if $(wildcard $(INSTALLED)),,$(wildcard .whl))
gpu-check: $(if $(OFFLINE),,$(INSTALLED))
	$(if $(OFFLINE),$(PYTHON),$(BIN)/python) -m tests.gpu_check $(if $(OFFLINE),--wheels .whl) $(ARGS)

install-check: $(INSTALLED)
	.ci/install-check without-nvcc with-nvcc

clean:
	rm -rf build dist safeq/*.so

$(INSTALLED): requirements-dev.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt
	SAFEQ_CUDA_ARCHS=none $(BIN)/pip install --no-build-isolation --editable .
	touch $@
