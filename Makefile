# Every target sets up what it needs in $(VENV). Only Python 3.11 and make are required.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
# Further requirements, such as 'transformer-lens==3.9.*'.
WITH ?=
# Some test files or folders. All unless given.
TESTS ?=
BIN := $(VENV)/bin
# The tests that depend on the version of TransformerLens. Under 3.9, MODEL_FILTER keeps those of
# HookedTransformer, and of the bridge only its own checks: `make test` runs the others on a bridge.
MODEL_FILTER := hooked or (test_conformance and (fast or layers or knockout or generation)) or test_architectures or test_loading or test_released
MODEL_TESTS := $(addprefix tests/,models engine interventions jobs readouts studies \
	test_conformance.py test_real_models.py test_released.py)

.PHONY: demo test test-slow test-tl3 lint docs package bench gpu

demo: $(VENV)/.base
	$(BIN)/lens-probes demo --out out/demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 $(TESTS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow -s

test-tl3:
	$(MAKE) test VENV=.venv-tl3 WITH="'transformer-lens==3.9.*'" TESTS="$(MODEL_TESTS) -k '$(MODEL_FILTER)'"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict
	$(BIN)/pytest -n 2 -m docs

package: $(VENV)/.dev
	$(BIN)/python -m build

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(CASES)

gpu: $(VENV)/.test
	$(BIN)/pytest tests/engine -k gpu
	$(BIN)/python -m benchmarks.gpu

# PyTorch is pinned for development only: the package itself takes a range.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.base: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --quiet --editable . $(WITH)
	touch $@

$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --quiet --editable '.[$*]' $(WITH)
	touch $@ $(VENV)/.test $(VENV)/.base
