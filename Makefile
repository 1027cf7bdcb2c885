.PHONY: configure build test-packages demo test test-vllm lint format clean

# The test of the wheel builds the library again, and finds its objects here.
export CCACHE_DIR ?= $(CURDIR)/build/ccache
export CXX
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache

configure:
	scripts/setup
	cmake -S . -B build -G Ninja -DMATMUX_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
	  -DCUDAToolkit_ROOT="$(CURDIR)/.venv/cuda" --log-level=WARNING

# Ninja takes every core, whatever number of jobs make has.
build: configure
	MAKEFLAGS= cmake --build build

demo: configure
	cmake --build build --target matmux_cli
	.venv/bin/python examples/demo.py build/matmux

test-packages: configure
	scripts/install-list requirements-test.txt
	scripts/install-list requirements-packers.txt --no-deps --upgrade --target .venv/packers

# PyTorch downloads while the library builds.
test:
	scripts/setup --test
	$(MAKE) --jobs=2 build test-packages
	OMP_WAIT_POLICY=passive ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error

# vLLM pins its own PyTorch, so it gets an environment of its own.
test-vllm: build
	scripts/setup-vllm
	PYTHONPATH="$(CURDIR)/build/python" build/vllm/bin/python -m pytest -q -rs tests/vllm

sources = $(shell find include src bench cli examples python tests -name '*.[ch]pp' -o -name '*.cuh' -o -name '*.cu')

lint: build test-packages
	scripts/setup --lint
	clang-format-22 --dry-run -Werror $(sources)
	scripts/tidy $(filter %.cpp,$(sources))
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

format:
	scripts/setup --lint
	clang-format-22 -i $(sources)
	.venv/bin/ruff format

clean:
	rm -rf build .venv
