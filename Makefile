# PYTHON=path/to/python uses an existing environment as it is, in place of building .venv.
PYTHON ?= .venv/bin/python
OWN_ENVIRONMENT := $(filter .venv/bin/python,$(PYTHON))
# With an NVIDIA driver, .venv gets a CUDA build of torch, if it has none, and a matching nvcc. GPU= prevents that.
GPU ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo yes)
TRAINING := .venv/.training$(if $(GPU),-gpu)
FOR_TRAINING := $(if $(OWN_ENVIRONMENT),$(TRAINING))
FOR_EVERYTHING := $(if $(OWN_ENVIRONMENT),.venv/.installed)

# Its Python may have been upgraded away since it was set up.
IF_BROKEN := $(if $(shell .venv/bin/python -c 'print("ok")' 2>/dev/null),,always)

.PHONY: always setup train board docs site test test-slow lint clang-check python-check cuda-check cuda-dry-run gpu-check

setup: $(FOR_EVERYTHING)

.venv/.training: pyproject.toml $(IF_BROKEN)
	@scripts/make-venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.training-gpu: pyproject.toml $(IF_BROKEN)
	@scripts/make-venv gpu
	.venv/bin/python -m pip install --quiet --editable '.[gpu]'
	@.venv/bin/python -c 'import torch; raise SystemExit(0 if torch.cuda.is_available() else \
		f"error: torch {torch.__version__} cannot use this GPU; install a CUDA build that suits the driver (CUDA 13 needs " \
		"580 or newer) into .venv, or use the CPU with make GPU=")'
	touch $@

.venv/.installed: $(TRAINING)
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

train: $(FOR_TRAINING)
	$(PYTHON) train.py $(ARGS)

board: $(FOR_TRAINING)
	$(PYTHON) -m lm board $(ARGS)

docs: setup
	$(PYTHON) -m lm.settings.keys
	$(PYTHON) -m scripts.write_reference

site: setup
	rm -rf build/pages
	mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs build/pages
	$(PYTHON) -m zensical build --clean --strict

test: setup
	$(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: setup
	$(PYTHON) -m pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache

clang-check: setup
	$(PYTHON) -m pytest -n 2 -m clang_check -rs tests/kernels $(ARGS)

python-check:
	scripts/check-newest-python

cuda-check: setup
	$(PYTHON) -m pytest -m cuda_check -rs tests/cuda $(ARGS)

cuda-dry-run: setup
	$(PYTHON) -m tests.cuda.dry_run $(ARGS)

gpu-check: setup
	$(PYTHON) -m tests.gpu.check $(ARGS)
