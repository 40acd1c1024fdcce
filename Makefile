# PYTHON=path/to/python uses an existing environment as it is, in place of building .venv.
PYTHON ?= .venv/bin/python
OWN_ENVIRONMENT := $(filter .venv/bin/python,$(PYTHON))
FOR_TRAINING := $(if $(OWN_ENVIRONMENT),.venv/.training)
FOR_EVERYTHING := $(if $(OWN_ENVIRONMENT),.venv/.installed)

.PHONY: setup train board test test-slow lint cuda-check gpu-check

setup: $(FOR_EVERYTHING)

.venv/.training: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet torch==2.13.0
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.installed: .venv/.training
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

train: $(FOR_TRAINING)
	$(PYTHON) train.py $(ARGS)

board: $(FOR_TRAINING)
	$(PYTHON) -m tensorboard.main --logdir outputs $(ARGS)

test: setup
	$(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: setup
	$(PYTHON) -m pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache

cuda-check: setup
	$(PYTHON) -m pytest -m cuda_check -rs tests/cuda $(ARGS)

gpu-check: setup
	$(PYTHON) -m tests.gpu.check $(ARGS)
