# Needs Python 3.11 or newer and make. A C++17 compiler adds the kernels.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as jax==0.10.2 or "jax[cuda13]".
WITH ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find kernels -type f)

.PHONY: demo test lint benchmark notebooks packages sanitize test-gpu clean

demo: $(VENV)/.installed
	$(BIN)/python -m jgather

test: $(VENV)/.extra-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.extra-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: $(VENV)/.extra-notebooks
	$(BIN)/jupyter execute notebooks/*.ipynb $(ARGS)

packages:
	PYTHON=$(PYTHON) bash .ci/packages $(ARGS)

sanitize:
	$(MAKE) -C kernels/sanitize

test-gpu: $(VENV)/.extra-test
	PYTHON=$(BIN)/python bash kernels/cuda/check.sh

clean:
	rm -rf $(VENV) build dist

$(VENV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(VENV)
	@echo "Installing jgather and JAX into $(VENV), and compiling the kernels. This takes a few minutes."
	$(PIP) --editable . $(WITH)
	touch $@

# Installs an extra's requirements alone, since installing jgather again would compile the kernels again.
$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(PIP) --requirement $@.txt $(WITH)
	touch $@
