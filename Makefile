# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test lint test-models

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	.venv/bin/python -m pytest

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-models: .venv/ready
	.venv/bin/python -m pytest -m download

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
