# Each target makes the virtual environment that it needs.
PYTHON ?= python3
OLDEST ?= .venv-oldest
AARCH64 = PYTHONPATH=.venv-aarch64/packages:src:ir:codegen \
	qemu-aarch64-static -L .venv-aarch64/root .venv-aarch64/root/usr/bin/python3.11

.PHONY: demo test lint test-models campaign test-oldest test-aarch64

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
	.venv/bin/python tests/campaign.py graphs 0 20000 --target native
	.venv/bin/python tests/campaign.py programs 0 2000
	.venv/bin/python tests/campaign.py programs 0 2000 --target native
	.venv/bin/python tests/campaign.py text 0 10000

# With each `>=` in pyproject.toml as `==`. Needs Python 3.11, and several GB for torch.
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest

# Needs Debian's qemu-user-static and mmdebstrap.
test-aarch64: .venv-aarch64/ready
	$(AARCH64) -m pytest -p no:cacheprovider tests/test_vector_math.py
	$(AARCH64) tests/campaign.py graphs 0 40 --target native
	$(AARCH64) tests/campaign.py programs 0 80 --step 2 --target native

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable '.[native]'
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(OLDEST)/ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable . \
		$$(grep -oE '[][a-z0-9_]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/') \
		onnxruntime onnxscript mpmath matplotlib ruff
	touch $@

.venv-aarch64/ready: .venv/ready
	rm -rf .venv-aarch64 && mkdir .venv-aarch64
	mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm .venv-aarch64/root
	.venv/bin/python -m pip install --quiet --target .venv-aarch64/packages --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --python-version 3.11 \
		numpy attrs jinja2 llvmlite ml_dtypes pytest
	touch $@
