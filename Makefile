PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CPU_SOURCES := $(wildcard csrc/cpu/*.* csrc/cpu/engine/*)
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: setup demo test test-sanitized test-neon test-install lint bench gpu-check

setup: $(INSTALLED)

demo: setup
	$(BIN)/fastflow demo

# By file, so that each of the slow fixtures is made once.
test: setup
	$(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist loadfile

# Python is not built with ASan, so its runtime has to come first, and libstdc++ for exceptions.
# Python's own leaks are left alone. A report ends the process, so pytest must not hold it back.
SANITIZED := build/sanitized
test-sanitized: setup
	MAKEFLAGS= CXXFLAGS='-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all' \
	  $(BIN)/python setup.py --quiet build_ext --build-lib $(SANITIZED) --build-temp $(SANITIZED)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16 OMP_WAIT_POLICY=passive $(ONE_THREAD) \
	  $(BIN)/python -m pytest --capture=sys \
	  -p tests.builds --extension $(SANITIZED)/fastflow/_cpu.*.so \
	  tests/backends/test_backends.py tests/backends/test_cpu_extension.py tests/backends/test_skip.py \
	  tests/backends/test_multirate.py tests/sampler/test_endurance.py tests/faircal/test_faircal_kernels.py \
	  tests/inputs/test_resize.py tests/engines/test_native.py \
	  -k '(native or resize or cpu- or threads or extension or 4000-cpu or faircal) and not heun_reproduces and not flat_memory'

# Needs g++-aarch64-linux-gnu and qemu-user. It leaves out the tests with thousands of draws.
test-neon: setup build/neon
	$(ONE_THREAD) $(BIN)/python -m pytest -p tests.builds \
	  tests/backends/test_backends.py tests/backends/test_skip.py tests/backends/test_multirate.py \
	  tests/faircal/test_faircal_kernels.py tests/inputs/test_resize.py \
	  --emulated 'qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon' \
	  -k 'neon and not heun_reproduces and not more_images'

test-install: setup
	.ci/install $(BIN)/python

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Without its dependencies, as one of them reports to an analytics service.
bench: setup
	$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/python -m bench

# It installs nothing, so that it runs offline with any Python that has torch. See docs/cuda.md.
RESULTS ?= build/gpu-check.json
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check --results $(RESULTS) $(PART:%=--part %)

build/neon: tests/builds/main.cpp $(CPU_SOURCES)
	mkdir -p build
	aarch64-linux-gnu-g++ $$(cat csrc/cpu/compile_flags.txt) -Werror -DISA=neon -Icsrc/cpu \
	  $< csrc/cpu/sampler.cpp csrc/cpu/pairs.cpp csrc/cpu/kernel.cpp -o $@

$(INSTALLED): pyproject.toml setup.py constraints.txt $(CPU_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
