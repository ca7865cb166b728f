# The interpreter that creates .venv. By default .ci/find-python chooses one.
PYTHON ?= $$(.ci/find-python 3.14 3.15)
BIN := .venv/bin
INSTALLED := .venv/.installed
OLD_TRITON := .venv/triton-3.6
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-main test-ptx test-slow test-old-triton lint gpu-report install

demo: install
	$(BIN)/spq demo

test: test-main test-ptx

test-main: install
	$(PYTEST) -m "not slow"

# test_verification.py runs no kernel, so it is not repeated.
PTX_TESTS := tests/kernels --ignore=tests/kernels/test_verification.py tests/runtime/test_replay.py tests/runtime/test_compile.py
test-ptx: install
	TEST_KERNELS=ptx $(PYTEST) $(PTX_TESTS) -m "not slow"

test-slow: install
	$(PYTEST) -m slow
	TEST_KERNELS=ptx $(PYTEST) $(PTX_TESTS) -m slow
	TEST_KERNELS=ptx $(PYTEST) tests/test_docs.py -m 'slow and compiled'

# The GPU report also runs on an H100 with Triton 3.6. `lint` checks the source against that machine's Python 3.12.
test-old-triton: install $(OLD_TRITON)
	TEST_KERNELS=ptx PYTHONPATH=$(OLD_TRITON) $(PYTEST) -k "sm_90 and (vit_small or candidate or unsigned) or hadamard or head-norms" \
		tests/kernels/test_machine_code.py tests/kernels/test_mma_rewriting.py tests/kernels/test_specialized_code.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.:kernels $(BIN)/lint-imports --no-cache

# With PYTHON=... this runs in that environment as it is, and installs nothing.
OWN_PYTHON := $(filter-out file,$(origin PYTHON))
gpu-report: $(if $(OWN_PYTHON),,install)
	PYTHONPATH=".:kernels$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(OWN_PYTHON),$(PYTHON),$(BIN)/python) -m bench.speed.gpu_report $(ARGS)

install: $(INSTALLED)

$(BIN)/python:
	python=$(PYTHON) && "$$python" -m venv .venv

$(OLD_TRITON): | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ triton==3.6.0

$(INSTALLED): pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[plot,dev]'
	touch $@
