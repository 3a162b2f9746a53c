PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint docs gpu

train: .venv/core
	$(BIN)/ppo-lightning fit --config cartpole $(ARGS)

test: .venv/dev
	$(BIN)/pytest -q -n 2 $(ARGS)

gpu: .venv/dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# No cache: ruff keeps its verdict on import order when a module is added or moved.
lint: .venv/dev
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/python docs/gather.py
	$(BIN)/zensical build --clean --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/core
