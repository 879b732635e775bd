PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-journeys test-real test-gpu gpu-wheels test-cluster test-nodes test-job test-containers test-toolkits test-faults test-compiled test-peers lint bench refresh matrix arithmetic clean

# Solve, create and prove an environment in build/demo: for this machine's GPU, or else for an example one.
demo: .venv/installed
	@mkdir -p build/demo
	@if $(BIN)/dsenv detect --json 2>/dev/null | grep -q capability; then \
		echo "Target: this machine's GPU."; target="--gpu auto"; \
	else \
		echo "No GPU found. Target: an example H100 on driver 580.95.05."; target="--gpu h100 --driver 580.95.05"; \
	fi; \
	$(BIN)/dsenv solve $$target --no-project -o build/demo/env.lock
	$(BIN)/dsenv create build/demo/env.lock -p build/demo/env

# Quick: real py-rattler and uv, against tiny registries on loopback.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q solver # where Python is told to write no bytecode, each command would compile dsenv anew
	$(BIN)/pytest -n 2 --dist worksteal

# The slower tests against the tiny registries: installs, builds, interrupts and sweeps.
test-journeys: .venv/installed-dev
	$(BIN)/python -m compileall -q solver
	$(BIN)/pytest -n 2 --dist worksteal -m "journey and not cluster and not peers" --durations=10

# One real environment from the real registries, and real faults in it.
test-real: .venv/installed-dev
	$(BIN)/pytest -m "real and not faults" --durations=5

# The proof on this machine's GPU, with the torch of $(PYTHON) and the nvcc on PATH. It needs no network.
GPU_TESTS = PATH="$$PATH:$(CURDIR)/build/gpu-site/bin" \
	PYTHONPATH=$(CURDIR):$(CURDIR)/solver:$(CURDIR)/build/gpu-site$${PYTHONPATH:+:$$PYTHONPATH} \
	$(PYTHON) -m pytest --confcutdir tests/gpu -m gpu -v -rPsf --tb=short --durations=0 tests/gpu
test-gpu:
	rm -rf build/gpu-site
	if [ -d build/gpu-wheels ]; then \
		$(PYTHON) -m pip install --quiet --no-index --no-deps --target build/gpu-site build/gpu-wheels/*.whl; fi
	$(GPU_TESTS) -n 3 --maxschedchunk 1 -k "not full_gpu"
	$(GPU_TESTS) -k full_gpu # it fills the GPU, and so runs alone

# What test-gpu needs beyond torch, for a machine without a network. GPU_PYTHON is that machine's, such as 3.12.
gpu-wheels: .venv/installed
	$(BIN)/python -m pip download --quiet --only-binary=:all: --python-version $(GPU_PYTHON) -d build/gpu-wheels \
		einops ftfy hjson msgpack ninja nvidia-ml-py packaging psutil py-cpuinfo pydantic pyelftools pytest-xdist \
		platformdirs pyyaml tomli tqdm
	$(BIN)/python -m pip wheel --quiet --no-deps -w build/gpu-wheels deepspeed

# Real Slurm, sshd, network namespaces and full disks. It needs root, and the Debian packages that .ci/run names.
test-cluster: .venv/installed-dev
	$(BIN)/pytest -m cluster -n 2 --dist loadfile --durations=8

# Faults planted among four hosts. It needs what test-cluster does, and pdsh, iproute2 and nftables. Not part of CI.
test-nodes: .venv/installed-dev
	$(BIN)/pytest -m nodes -rP

# From a login node, over an air gap, to a job in real Slurm. It needs what test-cluster does. Not part of CI.
test-job: .venv/installed-dev
	$(BIN)/pytest -m job --durations=8

# Build both container recipes, and train in each image. It needs root, buildah and debootstrap. Not part of CI.
test-containers: .venv/installed-dev
	$(BIN)/pytest -m containers --durations=0

# Real toolkits in Debian's layout, conda's and that of PyPI's wheels, and a stack on CUDA 11. It needs root. Not part of CI.
test-toolkits: .venv/installed-dev
	$(BIN)/pytest -m toolkits --durations=0

# Real faults in real environments, for the doctor, attach and fix. It needs root. Not part of CI.
test-faults: .venv/installed-dev
	$(BIN)/pytest -m faults

# Real builds and imports of flash-attn, vllm and their like. It takes an hour and 40 GB. Not part of CI.
test-compiled: .venv/installed-dev
	$(BIN)/pytest -m compiled -rP --durations=0

# The exports, judged by the tools that read them.
test-peers: .venv/installed-dev
	$(BIN)/pytest -m peers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Beside pixi, conda-lock and the by-hand recipe. It takes an hour and 50 GB; see docs/reference/speed.md.
bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)

refresh: .venv/installed
	$(BIN)/python -m tools.upkeep refresh $(ARGS)

matrix: .venv/installed
	$(BIN)/python -m tools.upkeep matrix $(ARGS)

# Every DeepSpeed beside plain PyTorch. It takes a minute for each release; see docs/reference/wrong-results.md.
arithmetic: .venv/installed
	$(BIN)/python -m tools.upkeep arithmetic $(ARGS)

clean:
	rm -rf .venv build

.venv/installed: pyproject.toml
	$(PYTHON) tools/make_venv.py .venv
	$(BIN)/python -m pip install --quiet -e .
	@touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	@touch $@
