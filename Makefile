PYTHON ?= python3
TORCH := torch==2.13.0
NATIVE := pyproject.toml $(shell find csrc -type f)

.PHONY: demo test bench

demo: .venv-demo/installed
	.venv-demo/bin/picp run darcy --out runs/darcy

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest

bench: .venv/installed
	.venv/bin/python -m bench

.venv-demo/installed: $(NATIVE) $(shell find picp_fast -name '*.py')
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet $(TORCH) .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
