PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint wheel bench gpu-wheels gpu

train: .venv/.train
	$(BIN)/rb-torchrl fit --config configs/blocking_maze.yaml

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: .venv/.dev
	.ci/check-wheel

bench: .venv/.bench
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.replay_speed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.interface_speed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.slice_speed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.fit_speed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.study_speed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.device_counts

# What a GPU machine with Python 3.12, torch, Numba, Lightning, TensorBoard and pytest still lacks.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest .wheels \
		'torchrl==0.15.*' 'tensordict==0.15.*' hoptorch pyvers 'jsonargparse<5' docstring-parser \
		typeshed-client gymnasium farama-notifications

# With .wheels/ it uses the machine's own Python, and needs no network.
WHEELS := $(wildcard .wheels/*.whl)
GPU_PYTHON := $(if $(WHEELS),PYTHONPATH=.wheels/site $(PYTHON),$(BIN)/python)

gpu: $(if $(WHEELS),.wheels/site,.venv/.dev)
	$(GPU_PYTHON) -c 'import torch; print(torch.cuda.get_device_name())'
	$(GPU_PYTHON) -m pytest -q -m cuda
	$(GPU_PYTHON) -m benchmarks.gpu_speed

.wheels/site: $(WHEELS)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $@ $^
	touch $@

# `.venv/.NAME` records that the extra NAME of pyproject.toml is installed.
.venv/.%: pyproject.toml
	@echo "Installing into .venv. The first time, this takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable ".[$*]"
	touch $@
