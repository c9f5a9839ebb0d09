# `make train` and `make test` work on a fresh machine: they build what they need in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard kernels/csrc/*.* kernels/csrc/ops/*.*)
INSTALL ?= $(BIN)/python -m pip install -q $(PINS)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: train notebook gpu-report test test-all test-sanitized test-aarch64 test-cuda-compile \
	test-gpu lint docs bench clean install-dependencies install-project

train: $(VENV)/.installed
	$(BIN)/python -m experiments.ag_news $(ARGS)

notebook: $(VENV)/.extra-notebook
	$(BIN)/jupyter lab experiments/notebooks/tour.ipynb $(ARGS)

gpu-report: $(VENV)/.extra-cuda
	$(BIN)/python -m experiments.gpu_report $(ARGS)

# With no ARGS it takes a sample of the cases that compile, to finish in a few minutes.
test: $(VENV)/.extra-test
	$(PYTEST) -m "not slow and not gpu" $(or $(ARGS),--cases=2)

test-all: $(VENV)/.extra-test
	$(PYTEST) -m "not cubin" $(ARGS)

NATIVE_ONLY := not xla and not pallas and not test_attention_blocks and not test_cudnn

# Linux and GCC only. Python is not built with the sanitizer, so its runtime is preloaded.
# Recording a stack for each of the compiler's allocations would slow every test.
test-sanitized: $(VENV)/.extra-test
	$(INSTALL) --no-deps --upgrade --target build/sanitized . -Ccmake.define.JAXNETS_SANITIZE=ON
	JAXNETS_LIBRARY=$(CURDIR)/build/sanitized/jaxnets_kernels/libjaxnets_native.so \
		JAXNETS_REQUIRE_NATIVE=1 ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) -m "not slow" -k "$(NATIVE_ONLY)" tests/kernels tests/text/test_ngrams.py $(ARGS)

# Needs CMake, and Debian's qemu-user and g++-aarch64-linux-gnu.
EMULATED := cmake -S tests/emulated -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(abspath $(BIN))/python
test-aarch64: $(VENV)/.extra-test
	$(EMULATED) -B build/proxy >/dev/null
	$(EMULATED) -B build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ >/dev/null
	cmake --build build/proxy -j 2 && cmake --build build/aarch64 -j 2
	JAXNETS_LIBRARY=$(CURDIR)/build/proxy/libproxy.so JAXNETS_REQUIRE_NATIVE=1 \
		JAXNETS_TEST_SERVER="qemu-aarch64 -cpu max $(CURDIR)/build/aarch64/server" \
		$(PYTEST) -m "not slow" -k "$(NATIVE_ONLY) and not sharding" tests/kernels $(ARGS)

test-cuda-compile: $(VENV)/.extra-test $(VENV)/.cuda-plugin
	JAXNETS_TEST_CUDA_PLUGIN=$(abspath $(VENV)/cuda-plugin) \
		$(PYTEST) -m cubin tests/kernels/pallas/test_compiled.py $(ARGS)

# One process, since the tests share the card.
test-gpu: $(VENV)/.extra-test $(VENV)/.extra-cuda
	$(BIN)/python -m pytest -q -m gpu $(ARGS)

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# Any warning fails the build, and a broken link is one. -E reads every page again, to check all.
docs: $(VENV)/.extra-docs
	$(BIN)/python -m sphinx -q -W -E docs build/docs
	@echo "Open build/docs/index.html in a browser."

bench: $(VENV)/.extra-bench
	for name in softmax reduce attention rnn convolution inference accelerate fortran encoders decoder seq2seq vision bfloat16 text classifiers pairs standalone defaults scale training sharding depth short_runs charts; do $(BIN)/python -m experiments.bench $$name || exit; done

clean:
	rm -rf $(VENV) build

# pip comes last: a venv that was interrupted, or that lacked Debian's python3-venv, is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else \
		"jaxnets needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# Prints a list of requirements from the table [project] of pyproject.toml.
requirements = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]$(1), sep="\n")'

# pip uses one core, so the dependencies are installed while the kernels compile.
$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	@echo "Installing jaxnets in $(VENV) and compiling its kernels; this takes a few minutes."
	@$(MAKE) --no-print-directory -j 2 install-dependencies install-project
	@touch $@

install-dependencies:
	@$(call requirements,["dependencies"]) > $(VENV)/.dependencies.txt
	$(INSTALL) -r $(VENV)/.dependencies.txt

install-project:
	$(INSTALL) --no-deps -e .

# Installs an extra's packages without building the project again.
$(VENV)/.extra-%: $(VENV)/.installed
	@echo "Installing the packages of the extra '$*' in $(VENV)."
	@$(call requirements,["optional-dependencies"]["$*"]) > $@.txt
	$(INSTALL) -r $@.txt
	@mv $@.txt $@

# Without a card, JAX's CUDA plugin complains at every import, so it is kept off the usual path.
$(VENV)/.cuda-plugin: $(VENV)/.installed
	version=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && \
		$(INSTALL) --upgrade --target $(VENV)/cuda-plugin nvidia-cuda-nvcc \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	@touch $@
