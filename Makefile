PYTHON ?= python3
TORCH := torch==2.13.0
NATIVE := pyproject.toml $(shell find csrc -type f)
NEURALOPERATOR_TESTS := $(addprefix neuralop., layers.tests.test_spectral_convolution layers.tests.test_fno_block \
	models.tests.test_fno)

.PHONY: demo test test-peers bench gpu

demo: .venv-demo/installed
	.venv-demo/bin/picp run darcy --out runs/darcy

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -q

# PhysicsNeMo's and PDEBench's models, and neuraloperator's own tests, all accelerated.
test-peers: .venv/peers
	.venv/bin/pytest tests/adapters/test_other_peers.py
	.venv/bin/python -m pytest -q -p tests.adapters.accelerating_plugin --pyargs $(NEURALOPERATOR_TESTS)

bench: .venv/installed
	.venv/bin/python -m bench
	.venv/bin/python -m bench.memory

# In the current environment, offline and with no build. For time, the peer's FNO is not compiled.
gpu:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --gpu -q -n 12 --dist loadgroup
	$(PYTHON) -m bench --device cuda --skip-peer 'classic compiled' -k '^(?!accelerate (Tucker|classic)|.*untuned)'
	$(PYTHON) -m bench.memory --device cuda

.venv-demo/installed: $(NATIVE) $(shell find picp_fast -name '*.py')
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet $(TORCH) .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

# Without their own requirements, which would replace torch.
.venv/peers: .venv/installed
	.venv/bin/pip install --quiet --no-deps --ignore-requires-python pdebench==0.1.0 nvidia-physicsnemo==2.3.0
	.venv/bin/pip install --quiet $(TORCH) cftime einops gitpython h5py hydra-core importlib-metadata jaxtyping nvtx \
		psutil requests tensordict termcolor tqdm treelib warp-lang
	touch $@
