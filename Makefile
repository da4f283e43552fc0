MAKEFLAGS += --no-print-directory
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV := .venv
TORCH := torch==2.13.0
OLDEST_TORCH := torch==2.11.*
NEWEST_TORCH := torch
CLANG := clang++
JOBS := 2
NATIVE := pyproject.toml $(shell find csrc -type f)
NEURALOPERATOR_TESTS := $(addprefix neuralop., layers.tests.test_spectral_convolution layers.tests.test_fno_block \
	models.tests.test_fno)

SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
KERNEL_TESTS := tests/ops tests/physics/test_estimates.py \
	$(addprefix --ignore=tests/ops/test_, ahead_of_time.py dispatch.py memory.py) \
	-k 'not compile and not 32_bits'

# $(call test_build,NAME,OPTIONS) runs the kernels' tests on the modules in build/NAME.
test_build = $(VENV)/bin/python -m pytest -q -x -p tests.other_builds --kernels build/$1 $2 $(KERNEL_TESTS)
# $(call build,NAME,CMAKE OPTIONS,TARGETS) builds them there.
build = cmake -S csrc -B build/$1 -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
	-Dnanobind_DIR=$$($(VENV)/bin/python -m nanobind --cmake_dir) $2 && cmake --build build/$1 -j $(JOBS) --target $3
# $(call foreign_python,PLATFORM) installs another system's Python in the target's folder.
foreign_python = CONDA_OVERRIDE_OSX=11 CONDA_OVERRIDE_WIN=10 \
	micromamba create --quiet --yes --prefix ./$(@D) --platform $1 --channel conda-forge python=$(PYTHON_VERSION)

# Wine 8 lacks a query that Intel's OpenMP makes to pin its threads, and parts of Microsoft's C library.
WINE := WINEPREFIX=$(CURDIR)/build/wine WINEDEBUG=-all KMP_AFFINITY=disabled \
	WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d' wine
PIP_FOR_WINDOWS := $(VENV)/bin/pip install --quiet --target build/win-64/Lib/site-packages --python-version $(PYTHON_VERSION) \
	--platform win_amd64 --only-binary :all:

.PHONY: demo docs wheel bench gpu test test-every-case test-peers test-torch test-clang test-sanitizers test-nehalem \
	test-neon test-large test-cards test-install test-wheel test-no-compiler test-wine compile-macos

demo: .venv-demo/installed
	.venv-demo/bin/picp run darcy --out runs/darcy

# The site, in build/site. It reads the docstrings without importing them, so it needs neither torch nor a compiler.
docs: .venv-docs/installed
	.venv-docs/bin/zensical build --clean --strict

# For this Python and all later ones. Its tag names the oldest glibc that this machine's build runs on.
wheel: build/tools/installed
	rm -rf build/wheels dist/*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/wheels .
	PATH="$(CURDIR)/build/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheels/*.whl
	build/tools/bin/abi3audit --strict dist/*-abi3-*.whl

test: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -q -n 2 --dist loadfile $(TESTS)

# Also the cases that `test` leaves out to save time.
test-every-case:
	$(MAKE) test TESTS='--every-case $(TESTS)'

# PhysicsNeMo's and PDEBench's models, and neuraloperator's own tests, all accelerated.
test-peers: $(VENV)/peers
	$(VENV)/bin/pytest tests/adapters/test_other_peers.py
	$(VENV)/bin/python -m pytest -q -p tests.adapters.accelerating_plugin --pyargs $(NEURALOPERATOR_TESTS)

# Each with the Triton that it requires, in an environment of up to 6 GB. TESTS narrows the run.
test-torch:
	for torch in '$(OLDEST_TORCH)' '$(NEWEST_TORCH)'; do \
		rm -rf .venv-torch && $(MAKE) VENV=.venv-torch TORCH="$$torch" .venv-torch/installed && \
		.venv-torch/bin/pip list | grep -E '^(torch|triton) ' && \
		OMP_WAIT_POLICY=passive .venv-torch/bin/pytest -q -n $(JOBS) --dist loadfile $(TESTS) || exit; \
	done
	rm -rf .venv-torch

test-clang: $(VENV)/installed
	$(call build,clang,-DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_CXX_FLAGS=-Werror,all)
	$(call test_build,clang)

# Python itself is not instrumented, so the runtime is preloaded, with the C++ library whose throw it wraps.
test-sanitizers: $(VENV)/installed
	$(call build,sanitizers,-DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_CXX_FLAGS_RELWITHDEBINFO='-O1 -g1 $(SANITIZERS)',all)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(call test_build,sanitizers,--capture=sys)

# A processor of 2008, with no AVX. Needs qemu-user.
test-nehalem: $(VENV)/installed
	$(call build,nehalem,,baseline)
	$(call test_build,nehalem,--emulator 'qemu-x86_64 -cpu Nehalem -U OPENBLAS_CORETYPE $(VENV)/bin/python')

# Needs qemu-user, g++-aarch64-linux-gnu and micromamba.
test-neon: $(VENV)/installed build/aarch64/installed
	$(call build,neon,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_INCLUDE_DIR=$(CURDIR)/build/aarch64/include/python$(PYTHON_VERSION),baseline)
	cp build/neon/baseline.*.so build/neon/baseline.so
	$(call test_build,neon,--emulator 'qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/bin/python$(PYTHON_VERSION)')

# Windows' own Python and torch. Needs Clang, lld, g++-mingw-w64-x86-64-posix, wine and micromamba.
# The test over all of float32 is left out, since MinGW's sine is wrong for huge arguments.
test-wine: $(VENV)/installed build/win-64/installed
	$(call build,windows,-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DCMAKE_CXX_COMPILER_TARGET=x86_64-w64-mingw32 -DCMAKE_RC_COMPILER=x86_64-w64-mingw32-windres \
		-DCMAKE_MODULE_LINKER_FLAGS='-fuse-ld=lld -static -pthread' -DNB_SUFFIX=.pyd \
		-DPython_INCLUDE_DIR=$(CURDIR)/build/win-64/include -DPython_LIBRARY=$(CURDIR)/build/win-64/libs/python$(subst .,,$(PYTHON_VERSION)).lib,all)
	mkdir -p build/win-64/Lib/site-packages/picp_fast_kernels
	cp build/windows/*.pyd build/win-64/Lib/site-packages/picp_fast_kernels
	$(WINE) build/win-64/python.exe -m pytest -q $(or $(TESTS),tests/ops) \
		-k 'not triton and not compile and not all_of_float32'
	$(WINE) build/win-64/python.exe -m picp_fast run darcy --out build/windows/run --no-cache --resolution 16 --epochs 5

# For Apple silicon, by Zig's Clang, which has macOS's headers. It cannot link with nanobind's options, so Apple's
# tools are replaced by `true`. Needs micromamba.
compile-macos: $(VENV)/installed build/osx-arm64/installed
	$(call build,macos,-DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 \
		-DCMAKE_INSTALL_NAME_TOOL=true -DCMAKE_CXX_LINKER_LAUNCHER=true \
		-DCMAKE_CXX_COMPILER='$(CURDIR)/build/zig/bin/zig;c++;--target=aarch64-macos.11.0' \
		-DPython_INCLUDE_DIR=$(CURDIR)/build/osx-arm64/include/python$(PYTHON_VERSION),baseline)

# Tensors of more than 2³¹ elements. Needs 12 GiB of memory.
test-large: $(VENV)/installed
	$(VENV)/bin/pytest -q --large --ignore tests/ops/test_ahead_of_time.py

# Compiles every Triton kernel for each card that it may be sent to. It needs no GPU.
test-cards: $(VENV)/installed
	$(VENV)/bin/pytest -q --large tests/ops/test_ahead_of_time.py

# These three run the main job in a clean environment: from an sdist and from a git URL,
test-install:
	tests/install.sh $(PYTHON) '$(TORCH)' source

# from the wheel on a machine with no compiler,
test-wheel: wheel
	tests/install.sh $(PYTHON) '$(TORCH)' wheel

# and from the source on such a machine.
test-no-compiler:
	tests/install.sh $(PYTHON) '$(TORCH)' portable

bench: $(VENV)/installed
	$(VENV)/bin/python -m bench
	$(VENV)/bin/python -m bench.memory
	$(VENV)/bin/python -m bench.host

# In the current environment, offline and with no build. For time, the peer's FNO is not compiled.
gpu: PYTHON = python3
gpu:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -p no:benchmark --gpu -q -n 12 --dist loadgroup
	$(PYTHON) -m bench --device cuda --skip-peer 'classic compiled' -k '^(?!accelerate (Tucker|classic)|.*untuned)'
	$(PYTHON) -m bench.memory --device cuda
	$(PYTHON) -m bench.host

.venv-demo/installed: $(NATIVE) $(shell find picp_fast picp_fast_cli -name '*.py')
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet $(TORCH) .
	touch $@

.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --group docs
	touch $@

# Compiling every installed module would take minutes, so Python compiles those that it imports, and keeps them.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/installed: $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile '$(TORCH)' --editable '.[dev]'
	touch $@

# Without their own requirements, which would replace torch.
$(VENV)/peers: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --no-deps --ignore-requires-python pdebench==0.1.0 nvidia-physicsnemo==2.3.0
	$(VENV)/bin/pip install --quiet $(TORCH) cftime einops gitpython h5py hydra-core importlib-metadata jaxtyping nvtx \
		psutil requests tensordict termcolor tqdm treelib warp-lang
	touch $@

build/tools/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet abi3audit auditwheel patchelf
	touch $@

build/aarch64/installed: | $(VENV)/installed
	$(call foreign_python,linux-aarch64)
	$(VENV)/bin/pip install --quiet --target $(@D)/lib/python$(PYTHON_VERSION)/site-packages --python-version $(PYTHON_VERSION) \
		--platform manylinux_2_28_aarch64 --only-binary :all: numpy
	touch $@

build/osx-arm64/installed:
	$(call foreign_python,osx-arm64)
	micromamba create --quiet --yes --prefix ./build/zig --channel conda-forge zig
	touch $@

# pip reads requirements as for this machine, where torch's would bring CUDA, and others leave out colorama and tzdata.
# Wine 8 lacks the library from which safetensors takes random bytes, so a stand-in forwards to an older one.
build/win-64/installed: pyproject.toml | $(VENV)/installed
	$(call foreign_python,win-64)
	$(WINE) winecfg -v win10
	echo 'EXPORTS ProcessPrng = advapi32.SystemFunction036' > $(@D)/random.def
	x86_64-w64-mingw32-gcc -shared -o $(@D)/bcryptprimitives.dll $(@D)/random.def
	$(VENV)/bin/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['dependencies'], sep='\n')" \
		| grep -v ^torch > $(@D)/requirements.txt
	$(PIP_FOR_WINDOWS) --no-deps '$(TORCH)'
	$(PIP_FOR_WINDOWS) -r $(@D)/requirements.txt colorama fsspec hypothesis jinja2 networkx pytest setuptools sympy \
		typing-extensions tzdata
	touch $@
