# PYTHON=path/to/python uses an existing environment as it is, in place of building .venv.
PYTHON ?= .venv/bin/python
OWN_ENVIRONMENT := $(filter .venv/bin/python,$(PYTHON))
# With an NVIDIA driver, .venv gets a CUDA build of torch and the nvcc that matches it. GPU= prevents that.
GPU ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo yes)
TRAINING := .venv/.training$(if $(GPU),-gpu)
FOR_TRAINING := $(if $(OWN_ENVIRONMENT),$(TRAINING))
FOR_EVERYTHING := $(if $(OWN_ENVIRONMENT),.venv/.installed)

.PHONY: setup train board test test-slow lint cuda-check cuda-dry-run gpu-check

setup: $(FOR_EVERYTHING)

.venv/.training: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet torch==2.13.0
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

# === leaves out 2.13.0+cpu.
.venv/.training-gpu: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet torch===2.13.0 --editable '.[gpu]'
	.venv/bin/python -c 'import torch; raise SystemExit(0 if torch.cuda.is_available() else \
		"error: torch cannot use this GPU, which needs NVIDIA driver 580 or newer; update it, or use the CPU with make GPU=")'
	touch $@

.venv/.installed: $(TRAINING)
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

cuda-dry-run: setup
	$(PYTHON) -m tests.cuda.dry_run $(ARGS)

gpu-check: setup
	$(PYTHON) -m tests.gpu.check $(ARGS)
