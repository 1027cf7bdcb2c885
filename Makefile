.PHONY: build demo test lint format clean

build:
	scripts/setup
	cmake -S . -B build -G Ninja -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
	  -DCUDAToolkit_ROOT="$(CURDIR)/.venv/cuda" -DMATMUX_BUILD_PYTHON=ON \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache --log-level=WARNING
	cmake --build build

demo: build
	.venv/bin/python examples/demo.py build/matmux

test: build
	ctest --test-dir build --output-on-failure --no-tests=error

sources = $(shell find include src bench cli examples tests -name '*.[ch]pp' -o -name '*.cuh' -o -name '*.cu')

lint: build
	scripts/setup --lint
	clang-format --dry-run -Werror $(sources)
	printf '%s\n' $(filter %.cpp,$(sources)) | xargs -P "$$(nproc)" -n 1 clang-tidy -p build --quiet
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

format:
	scripts/setup --lint
	clang-format -i $(sources)
	.venv/bin/ruff format

clean:
	rm -rf build .venv
