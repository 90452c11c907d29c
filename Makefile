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
# A third stack, on Python 3.13: the ARENA course's TransformerLens, and Colab's other libraries.
TL2 := .venv-tl2
TL2_STACK := 'transformer-lens==2.18.*' 'transformers==4.57.*' numpy==2.1.3 pandas==2.2.3 \
	datasets==4.0.0 plotly==5.24.1 ipywidgets==7.7.1 scikit-learn==1.6.1
TL2_TESTS := $(addprefix tests/,test_conformance.py test_help.py test_real_models.py test_released.py \
	data engine/test_engine.py interventions/test_pruning.py studies/test_patching.py \
	results/test_kinds.py results/test_pinned.py)
# These need a bridge, or an extra that is not installed there.
TL2_FILTER := not (gemma or harness_model or save_figure or cannot_reproduce or would_miss)

.PHONY: demo test test-slow test-tl3 test-tl2 lint docs package bench gpu

demo: $(VENV)/.base
	$(BIN)/lens-probes demo --out out/demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 $(TESTS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow -s

test-tl3:
	$(MAKE) test VENV=.venv-tl3 WITH="'transformer-lens==3.9.*'" TESTS="$(MODEL_TESTS) -k '$(MODEL_FILTER)'"

test-tl2: $(TL2)/.ours
	$(TL2)/bin/pytest -n 2 $(TL2_TESTS) -k '$(TL2_FILTER)'
	$(TL2)/bin/pytest -m docs tests/test_docs.py -k README

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m docs
	$(BIN)/mkdocs build --strict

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

# conda-forge has Python 3.13 with a small PyTorch. Without micromamba, python3.13 must be installed.
$(TL2)/.stack:
	if command -v micromamba; then \
		micromamba create -y -q -p $(abspath $(TL2)) -c conda-forge python=3.13 pip pytorch-cpu numpy=2.1.3; \
	else python3.13 -m venv $(TL2); fi
	$(TL2)/bin/pip install --quiet $(TL2_STACK)
	$(TL2)/bin/pip list --format=freeze > $@

# What is installed already is the constraint, so this fails if we would replace any of it.
$(TL2)/.ours: pyproject.toml $(TL2)/.stack
	$(TL2)/bin/pip install --quiet --constraint $(TL2)/.stack --editable . hypothesis pytest pytest-xdist
	touch $@
