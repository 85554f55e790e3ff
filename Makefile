# ONNX Runtime has no build for Python 3.15 yet.
PYTHON ?= $(if $(shell command -v python3.14),python3.14,python3)
BIN := .venv/bin
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: setup java demo lint pytest test test-gpu tools drills bench bench-gpu

setup: .venv/installed java

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14) and "Vendimia needs Python 3.14: make PYTHON=/path/to/python3.14")'
	test -x $(BIN)/pip -a -x $(BIN)/python3.14 || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

java:
	@sh infra/ensure-java.sh

demo: setup
	$(BIN)/vendimia demo

# mypy does not follow pyproject.toml's mapping of flows/ and tasks/, so it reads a tree of links.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/vendimia
	ln -s "$(CURDIR)"/vendimia/* "$(CURDIR)"/flows "$(CURDIR)"/tasks build/typed/vendimia/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p vendimia
	$(BIN)/cfn-lint infra/cloudformation.yaml

# The tests start hundreds of processes, and with PYTHONDONTWRITEBYTECODE each would compile the source again.
pytest: setup
	$(BIN)/python -m compileall -q vendimia flows tasks
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# mypy uses one core for minutes, so it runs beside the tests.
test: setup
	$(MAKE) --no-print-directory -j 2 lint pytest
	@if $(BIN)/python -c 'from vendimia.machine import has_gpu; exit(not has_gpu())'; then $(MAKE) test-gpu; fi

# Installs nothing, so that it works without a network. It uses .venv if there is one, and otherwise $(PYTHON).
test-gpu:
	HF_HUB_OFFLINE=1 timeout --foreground --verbose 590 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest \
		--confcutdir tests/gpu tests/gpu -m gpu -v -rs

# SeaweedFS is the S3 server of the drills; Compose checks infra/compose.yaml.
tools: .tools/bin/weed

.tools/bin/weed:
	$(CONDA_CREATE) --prefix "$(CURDIR)/.tools" seaweedfs docker-compose

drills: setup tools
	$(BIN)/pytest -m drill -v

# DATA is a folder of real pictures; docs/results.md describes it.
SCRATCH ?= $(or $(TMPDIR),/tmp)/vendimia-bench
AUTOGLUON := benchmarks/.venv-autogluon

bench: setup $(AUTOGLUON)/installed
	$(BIN)/python benchmarks/bench.py "$(DATA)" "$(SCRATCH)" $(ONLY:%='%')

# AutoGluon has no release for Python 3.14. It gets Vendimia's PyTorch, which is past its stated range, so that both
# have the same kernels.
$(AUTOGLUON)/installed: constraints.txt
	rm -rf $(AUTOGLUON)
	$(CONDA_CREATE) --prefix "$(CURDIR)/$(AUTOGLUON)" python=3.13 pip
	$(AUTOGLUON)/bin/pip install --quiet autogluon.multimodal==1.6.3
	$(AUTOGLUON)/bin/pip install --quiet --no-warn-conflicts $$(grep -E '^torch(vision)?==' constraints.txt)
	touch $@

bench-gpu: setup
	$(BIN)/python benchmarks/gpu.py
