# demo, test, lint, docs and bench set up what they need in .venv. gpu-check installs nothing, since it may run offline.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The newest CUDA that the driver supports; empty with no GPU.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9]*\)\..*/\1/p' | head -n 1)
CUDA := $(if $(DRIVER),$(if $(filter 11 12,$(DRIVER)),12,13))
GPU_EXTRA := $(if $(CUDA),cuda$(CUDA))
# NVRTC needs no GPU, so on Linux the tests compile the kernels with it in any case.
NVRTC_EXTRA := $(or $(GPU_EXTRA),$(if $(filter Linux,$(shell uname -s)),cuda13))
needs = $(addprefix $(VENV)/.has-,package $(1))

.PHONY: demo test lint docs bench gpu-check
.PRECIOUS: $(VENV)/.has-%

demo: $(call needs,$(GPU_EXTRA))
	$(BIN)/acl-cupy demo $(ARGS)

test: $(call needs,test $(NVRTC_EXTRA))
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(call needs,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(call needs,docs)
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

bench: $(call needs,bench $(GPU_EXTRA) $(if $(CUDA),peers))
	$(BIN)/python -m bench $(ARGS)

gpu-check:
	$(PYTHON) -m bench.gpu_check $(if $(filter-out file,$(origin PYTHON)),--python $(PYTHON)) $(ARGS)

$(VENV)/.has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# PyTorch is built for CUDA 13 from 2.11 on. The benchmark goes on without it if no build suits this machine.
$(VENV)/.has-peers: $(VENV)/.has-$(GPU_EXTRA)
	$(BIN)/python -m pip install --quiet 'cuda-toolkit[cublas,cusparse,nvjitlink]==$(CUDA).*'
	-$(BIN)/python -m pip install --quiet '$(if $(filter 12,$(CUDA)),torch<2.11,torch)'
	@touch $@

$(VENV)/.has-%: $(VENV)/.has-package
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
