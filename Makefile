PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# DeepSpeed runs on Linux alone. Elsewhere its tests skip.
ifeq ($(shell uname),Linux)
EXTRAS := dev,parquet,s3,detector,deepspeed
else
EXTRAS := dev,parquet,s3,detector
endif

.PHONY: demo test test-long lint bench gpu-check install

demo: install
	@$(BIN)/cafegan demo

test: .venv/.dev
	$(BIN)/pytest

test-long: .venv/.dev
	$(BIN)/pytest -m ""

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
