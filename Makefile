# Every target sets up what it needs under .venv/ and build/. See docs/development.md.

export PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22
JOBS ?= $(shell nproc)
DEVICE ?= cpu
BASE ?= HEAD

# uv installs no bytecode, and without it each process that a test starts compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(abspath $(VENV))/bin
INSTALL := scripts/venv $(VENV) install
CXX_FILES := $(shell find src tests/cpp -name '*.cpp' -o -name '*.h' -o -name '*.cuh')
# For cmake and ninja. Not exported, so that $(PYTHON) keeps its meaning.
IN_VENV := PATH="$(BIN):$$PATH"
CMAKE := $(IN_VENV) cmake
# Runs the GoogleTest program that follows, on all cores.
SHARDS := 8
IN_SHARDS := seq 0 $$(($(SHARDS) - 1)) | \
    xargs -P $(JOBS) -I {} env GTEST_TOTAL_SHARDS=$(SHARDS) GTEST_SHARD_INDEX={}

.PHONY: demo test test-core test-python test-sanitized test-wheel test-git test-opinfo \
        test-architectures test-images test-random test-trainers test-zero test-ranks test-recurrences lint format wheel compiler googletest \
        test-oldest test-browser chromium codegen-diff

demo: $(VENV)/.hotpass
	@$(BIN)/python examples/demo.py

test: test-core test-python

# The newest NVRTC no longer compiles for the oldest GPUs.
test-core test-python test-sanitized: export HOTPASS_TEST_NVRTC12 := \
    $(abspath $(VENV))/nvrtc12/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
test-core test-python test-sanitized: $(VENV)/.nvrtc12

test-core: $(VENV)/.hotpass | googletest
	$(CMAKE) -B $(BUILD)/editable -DHOTPASS_TESTS=ON --log-level=WARNING
	$(CMAKE) --build $(BUILD)/editable --target hotpass_tests -j $(JOBS)
	$(BUILD)/editable/hotpass_tests --gtest_brief=1

test-python: $(VENV)/.hotpass $(VENV)/.group-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet -n 2 --dist worksteal $(PYTEST_ARGS)

test-opinfo test-architectures: test-%: $(VENV)/.hotpass $(VENV)/.group-test
	PYTHONPATH=tests/python $(BIN)/python -m conformance $* --device $(DEVICE) --jobs $(JOBS) $(ARGS)

test-images: $(VENV)/.hotpass $(VENV)/.group-trainers
	PYTHONPATH=tests/python $(BIN)/python -m conformance images --device $(DEVICE) --jobs $(JOBS) $(ARGS)

test-random: $(VENV)/.hotpass $(VENV)/.group-test
	PYTHONPATH=tests/python $(BIN)/python -m random_programs $(ARGS)

test-ranks: $(VENV)/.hotpass $(VENV)/.group-test
	HOTPASS_TEST_LONG=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet \
	    tests/python/test_distributed.py tests/python/test_shard*.py \
	    tests/python/test_votes.py tests/python/test_ranks_command.py $(PYTEST_ARGS)

test-recurrences: $(VENV)/.hotpass $(VENV)/.group-test
	HOTPASS_TEST_LONG=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet \
	    tests/python/test_linear_recurrence.py tests/python/test_recurrent_models.py $(PYTEST_ARGS)

test-browser: | chromium
test-browser test-trainers test-zero: test-%: $(VENV)/.hotpass $(VENV)/.group-%
	OMP_NUM_THREADS=1 PYTHONPATH=tests/python $(BIN)/python -m pytest --quiet tests/$* $(PYTEST_ARGS)

codegen-diff: $(VENV)/.hotpass $(VENV)/.group-race
	$(IN_VENV) $(BIN)/python benchmarks/codegen_diff.py $(BASE) $(ARGS)

test-sanitized: $(VENV)/.group-build | googletest
	$(CMAKE) -G Ninja -B $(BUILD)/sanitized -DHOTPASS_SANITIZE=ON -DHOTPASS_TESTS=ON \
	    -DHOTPASS_PYTHON=OFF -DCMAKE_BUILD_TYPE=Debug -DCMAKE_UNITY_BUILD=ON --log-level=WARNING
	$(CMAKE) --build $(BUILD)/sanitized -j $(JOBS)
	$(IN_SHARDS) $(BUILD)/sanitized/hotpass_tests --gtest_brief=1

test-wheel: wheel
	scripts/check-install dist/hotpass-*.whl

# The same check, in minutes less: the wheel is packed from the objects of the editable build.
test-oldest: $(VENV)/.hotpass
	rm -rf $(BUILD)/oldest
	$(IN_VENV) $(BIN)/python -m build --wheel --no-isolation --skip-dependency-check \
	    --outdir $(BUILD)/oldest -Cbuild-dir=$(BUILD)/editable -Cbuild.targets=_core
	scripts/check-install $(BUILD)/oldest/hotpass-*.whl

test-git: | compiler
	scripts/check-install "hotpass @ git+file://$(CURDIR)"

lint: $(VENV)/.group-lint $(VENV)/.dependencies | googletest
	@scripts/need $(CLANG_FORMAT) $(CLANG_FORMAT) --version
	@scripts/need $(CLANG_TIDY) $(CLANG_TIDY) --version
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(CMAKE) -G Ninja -B $(BUILD)/lint -DHOTPASS_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python \
	    -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DCMAKE_UNITY_BUILD=ON --log-level=WARNING
	$(CMAKE) --build $(BUILD)/lint --target hotpass_embedded
	find $(BUILD)/lint -name 'unity_*.cxx' ! -path '*nanobind*' | \
	    xargs -n 1 -P $(JOBS) $(CLANG_TIDY) --quiet --config-file .clang-tidy -p $(BUILD)/lint

format: $(VENV)/.group-lint
	@scripts/need $(CLANG_FORMAT) $(CLANG_FORMAT) --version
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

wheel: $(VENV)/.group-wheel
	scripts/build-wheel $(VENV) $(BUILD)/wheel

# --- Setting up. Each file in $(VENV) records that its step is done. ---

.NOTPARALLEL: # The steps write to one environment; the builds are parallel inside.

$(VENV)/.group-%: pyproject.toml
	$(INSTALL) --quiet --group $*
	@touch $@

# Hotpass does not need numpy, but torch warns when it is missing.
$(VENV)/.dependencies: $(VENV)/.group-build
	$(INSTALL) numpy $$(sed -n 's/^dependencies = \[\(.*\)\]/\1/p' pyproject.toml | tr -d '",')
	@touch $@

$(VENV)/.nvrtc12:
	$(INSTALL) --quiet --target $(VENV)/nvrtc12 nvidia-cuda-nvrtc-cu12
	@touch $@

# Folders are listed too, so that removing a file counts as a change.
$(VENV)/.hotpass: $(VENV)/.dependencies CMakeLists.txt $(shell find src cmake) | compiler
	@echo "Building Hotpass. The first time takes a few minutes."
	$(IN_VENV) $(INSTALL) --quiet --force-reinstall --no-deps --no-build-isolation --editable . \
	    -Cbuild-dir=$(BUILD)/editable -Cbuild.targets=_core
	@touch $@

compiler:
	@scripts/need g++ $(CXX) --version
	@scripts/need python3-dev $(PYTHON) -c \
	    'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'

chromium:
	@scripts/need chromium chromium --version

googletest: compiler
	@scripts/need libgtest-dev $(CXX) -std=c++20 -E -x c++ -include gtest/gtest.h /dev/null
