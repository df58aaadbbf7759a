PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
C_FILES := $(shell find native -name "*.[ch]" -o -name "*.inc")

.PHONY: demo test test-full test-npu lint bench clean

demo: $(VENV)/.plain  ## Export a small model and ask it a question
	$(BIN)/llmc export $(DEMO_MODEL) -o out -p A8W4 --calibration-tokens 8192 --force
	$(BIN)/llmc run out "What is the capital of France?" --temperature 0 --max-new-tokens 64

# The tests build the C library with the environment's CMake.
export PATH := $(abspath $(BIN)):$(PATH)

test: lint  ## Every check that a change must pass
	$(BIN)/pytest -n 2 --dist loadfile

test-full: lint  ## The same, with the wide matrices and the slow real-model runs
	$(BIN)/pytest -n 2 --dist loadfile -m "not npu"

test-npu: $(VENV)/.dev  ## Set up Intel's NPU compiler, and compile a tiny model with it
	launcher="$${LLMC_NPU_PYTHON:-$$($(BIN)/python tools/setup_npu_compiler.py)}" && LLMC_NPU_PYTHON="$$launcher" $(BIN)/pytest -n 2 -m npu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

bench: $(VENV)/.dev  ## Measure llmc beside its peers: make bench TEXT=test.txt CALIBRATION_TEXT=valid.txt
	$(BIN)/python -m tools.bench --text "$(TEXT)" --calibration-text "$(CALIBRATION_TEXT)" $(SECTIONS)

clean:
	rm -rf $(VENV) .bench out

# torch goes in first, at its pinned version, so that no other package picks one.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	touch $@

# Installing also builds the C library.
INSTALLED := $(VENV)/.torch pyproject.toml hatch_build.py native/CMakeLists.txt $(C_FILES)

$(VENV)/.plain: $(INSTALLED)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(INSTALLED)
	$(PIP) --editable ".[all,dev]"
	touch $@
