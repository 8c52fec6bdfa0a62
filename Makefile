# Needs Python 3.11 or newer and make. A C++17 compiler adds the kernels.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as jax==0.10.2 or "jax[cuda13]".
WITH ?=
# A wheel of this checkout to install, which spares compiling the kernels again.
WHEEL ?=
# Set to 1 to install the libraries that the `library_steps` benchmarks call.
LIBRARIES ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find kernels -type f)

.PHONY: demo test test-h100 lint benchmark notebooks packages sanitize sanitize-threads check-macos test-arm test-gpu clean
# Two runs of pip must not share an environment.
.NOTPARALLEL:
# An install falls back to XLA if a kernel does not compile. These should stop and show the error.
test test-h100 test-gpu benchmark: export JGATHER_STRICT_BUILD = 1

demo: $(VENV)/.installed
	$(BIN)/python -m jgather

test: $(VENV)/.installed $(VENV)/.extra-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-h100: $(VENV)/.installed $(VENV)/.extra-test $(VENV)/.gpu-compiler
	JGATHER_REQUIRE_GPU_COMPILER=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 tests/h100 $(ARGS)

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed $(VENV)/.extra-benchmarks $(if $(LIBRARIES),$(VENV)/.extra-libraries)
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: $(VENV)/.installed $(VENV)/.extra-notebooks
	$(BIN)/jupyter execute notebooks/*.ipynb $(ARGS)

packages:
	PYTHON=$(PYTHON) bash .ci/packages $(ARGS)

sanitize:
	$(MAKE) -C kernels/sanitize

sanitize-threads:
	$(MAKE) -C kernels/sanitize SANITIZERS=thread BUILD=../../build/sanitize-threads

check-macos: $(VENV)/.zig
	$(MAKE) -C kernels/portable macos \
	  ZIG=$$($(BIN)/python -c 'import ziglang; print(ziglang.__path__[0])')/zig \
	  XLA_INCLUDE=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__path__[0])')/include

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm:
	$(MAKE) -C kernels/portable arm

test-gpu: $(VENV)/.installed $(VENV)/.extra-test
	PYTHON=$(BIN)/python bash kernels/cuda/check.sh

clean:
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(or $(WHEEL),$(BUILD_INPUTS)) | $(VENV)/pyvenv.cfg
ifeq ($(WHEEL),)
	@echo "Installing jgather and JAX into $(VENV), and compiling the kernels. This takes a few minutes."
	$(PIP) --editable . $(WITH)
else
	$(PIP) --force-reinstall --no-deps $(WHEEL)
	$(PIP) $(WHEEL) $(WITH)
endif
	touch $@

# Installs the requirements of jgather and of an extra, but not jgather, which would compile the kernels.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(PIP) --requirement $@.txt $(WITH)
	touch $@

# JAX's CUDA plugin, for its compiler alone. It stays off the path, where it would look for a GPU.
# The plugin can come out later than jaxlib, and one that is a release older still compiles.
$(VENV)/.gpu-compiler: $(VENV)/.extra-test
	rm -rf $(VENV)/gpu-compiler
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(PIP) --no-deps --target $(VENV)/gpu-compiler "jax-cuda13-plugin<=$$version" "jax-cuda13-pjrt<=$$version"
	touch $@

# A Clang that brings the headers of macOS, and jaxlib for XLA's.
$(VENV)/.zig: | $(VENV)/pyvenv.cfg
	$(PIP) ziglang==0.17.1 jaxlib $(WITH)
	touch $@
