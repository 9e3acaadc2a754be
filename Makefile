# Each target first installs what it needs, into a virtual environment of its own.
#
#   make run ARGS="ibm-granite/granite-3.1-1b-a400m-instruct --layer 12"
#   make test CUDA=cu13 PYTHON=python3.12 ARGS="-k route"

PYTHON ?= python3
CUDA ?= cu12
ifneq ($(filter census notebooks vllm,$(MAKECMDGOALS)),)
# These need torch, which PyPI has for CUDA 13 only.
override CUDA := cu13
endif
VENV ?= .venv-$(CUDA)

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
# Each core has a worker, so a pool of threads in BLAS or torch would only spin.
# The tests start a hundred processes, which need bytecode: containers often turn that off.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest \
	--numprocesses auto --maxprocesses 8 --dist worksteal

# With no NVIDIA driver, `make run` is spared the gigabyte of CUDA packages.
HAS_DRIVER := $(shell $(PYTHON) -c "import ctypes; print(ctypes.CDLL('libcuda.so.1'))" 2>/dev/null)

.PHONY: run test census notebooks vllm lint clean

run: $(VENV)/has-$(if $(HAS_DRIVER),gpu,core)
	$(BIN)/python -m cumoe run $(ARGS)

# The kernels are compiled with no GPU too, so the tests always need the CUDA packages.
test: $(VENV)/has-test
	$(PYTEST) $(ARGS)

# Every MoE architecture of transformers, of which `make test` tries a few. ARGS="--seed 1" redraws.
census: $(VENV)/has-test $(VENV)/has-census
	$(PYTEST) tests/checkpoints/test_census*.py tests/adapters/test_transformers_other_parts.py --exhaustive $(ARGS)

# The results go to build/notebooks. ARGS="--into notebooks" replaces the committed outputs.
notebooks: $(VENV)/has-notebooks $(if $(HAS_DRIVER),$(VENV)/has-gpu)
	$(BIN)/python notebooks/run.py $(ARGS)

# The plug-in, in real vLLM engines on the CPU. It downloads Granite 3.1 1B.
vllm: $(VENV)/has-vllm
	$(BIN)/python -m pytest tests/engine $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist cumoe.egg-info

EXTRAS_gpu := [$(CUDA)]
EXTRAS_test := [$(CUDA),test]
EXTRAS_census := [census]
EXTRAS_notebooks := [notebooks,transformers,jax]
EXTRAS_transformers := [transformers]
EXTRAS_lint := [lint]

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(PIP) --editable ".$(EXTRAS_$*)"
	@touch $@

# vLLM and three of its packages come without their dependencies: gigabytes of GPU code.
$(VENV)/has-vllm: tests/engine/requirements.txt $(VENV)/has-transformers
	$(PIP) --requirement $<
	$(PIP) --no-deps vllm==0.36.0 compressed-tensors==0.20.1 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and \
		'cumoe needs Python 3.11 or newer: try make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)
