PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# DeepSpeed runs on Linux alone. Elsewhere its tests skip.
ifeq ($(shell uname),Linux)
EXTRAS := dev,parquet,s3,detector,deepspeed
else
EXTRAS := dev,parquet,s3,detector
endif

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 8
CORE := equations fast_paths golden kernels plus ranks recipes step training use

.PHONY: demo test test-slow test-long test-oldest lint bench gpu-check install

demo: install
	@$(BIN)/cafegan demo

test: .venv/.dev
	$(PYTEST)

test-slow: .venv/.dev
	$(PYTEST) -m "slow and not long"

test-long: .venv/.dev
	$(BIN)/pytest -m ""

# The core, on the oldest torch that setup.cfg admits.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable '.[dev]' 'torch==2.6.*' 'torchvision==0.21.*'
	$(PYTEST:$(BIN)/%=.venv-oldest/bin/%) $(CORE:%=tests/test_%.py)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check

install: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) '.[$(EXTRAS)]'
	@touch $@
