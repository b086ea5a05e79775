PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

train: .venv/.installed
	$(BIN)/rb-torchrl fit --config configs/blocking_maze.yaml

test: .venv/.installed
	$(BIN)/pytest -q -n 2

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
