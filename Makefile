# Triton's embedded build needs Python 3.11 or 3.12.
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin

.PHONY: setup demo lint test test-sweep bench bench-adapters bench-admission bench-memory bench-images
.PHONY: bench-gateway bench-operations soak fuzz load-tools
.PHONY: bench-reuse bench-latency bench-scaling bench-perplexity perf-analyzer install-check gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Install Python 3.11 or 3.12, or set PYTHON."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/deploy-tools: tests/deploy/fetch_tools.sh .venv/installed
	$<
	touch $@

demo: setup
	$(BIN)/python -m examples.demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Threads that spin while they wait would starve the other test process.
test: lint .venv/deploy-tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile \
		-m 'not install and not sweep'

# The kernels, compiled for the GPUs and instruction sets that `make test` leaves out.
test-sweep: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4 -m sweep tests/kernels

bench: setup
	$(BIN)/python -m benchmarks.standard $(ARGS)

bench-gateway: setup
	$(BIN)/python -m benchmarks.gateway

bench-operations: setup
	$(BIN)/python -m benchmarks.operations $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak

fuzz: setup
	LORAPLEX_FUZZ_EXAMPLES=10000 $(BIN)/pytest -n auto tests/parsers

load-tools: setup
	$(BIN)/python -m benchmarks.load_tools

bench-latency: setup
	$(BIN)/python -m benchmarks.latency

bench-scaling: setup
	$(BIN)/python -m benchmarks.scaling

bench-perplexity: setup
	$(BIN)/python -m benchmarks.perplexity

bench-adapters: setup
	$(BIN)/python -m benchmarks.many_adapters

bench-admission: setup
	$(BIN)/python -m benchmarks.admission

bench-memory: setup
	$(BIN)/python -m benchmarks.memory

bench-images: setup
	$(BIN)/python -m benchmarks.images

bench-reuse: setup
	$(BIN)/python -m benchmarks.reuse

perf-analyzer: setup
	$(BIN)/python -m benchmarks.perf_analyzer

# Real installs into fresh environments, which is too slow for `make test`.
install-check: setup
	$(BIN)/pytest -m install

# Installs nothing and needs no network. Without .venv, it uses the machine's own Python.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,python3)
gpu-check: export PYTHONPATH := $(CURDIR)/backend$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")'
	OMP_WAIT_POLICY=passive OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -q tests/kernels tests/engine \
		--ignore tests/kernels/test_targets.py \
		$$($(GPU_PYTHON) -c 'import xdist; print("-n auto --maxprocesses 14")' 2>/dev/null)
	$(GPU_PYTHON) -m benchmarks.gpu_kernels
	$(GPU_PYTHON) -m benchmarks.gpu_engine
