# Every target first creates .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint format extension benchmark install-check clean

# Compiling the CUDA extension takes minutes, and the demo has no use for it without a GPU.
demo: $(INSTALLED) $(if $(shell command -v nvidia-smi),extension)
	$(BIN)/safeq demo $(ARGS)

test: extension
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Builds safeq._C if nvcc is installed. ninja recompiles only what changed.
extension: $(INSTALLED)
	$(BIN)/python setup.py --quiet build_ext --inplace

benchmark: extension
	$(BIN)/python -m benchmarks $(ARGS)

install-check: $(INSTALLED)
	.ci/install-check without-nvcc with-nvcc

clean:
	rm -rf build dist safeq/_C.*.so

$(INSTALLED): requirements-dev.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt
	SAFEQ_CUDA_ARCHS=none $(BIN)/pip install --no-build-isolation --editable .
	touch $@
