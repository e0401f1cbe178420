# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test lint test-models campaign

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

campaign: .venv/ready
	.venv/bin/python tests/campaign.py graphs 0 20000
	.venv/bin/python tests/campaign.py graphs 0 500 --target numba
	.venv/bin/python tests/campaign.py text 0 10000

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
