# Triton's embedded build needs Python 3.11 or 3.12.
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin

.PHONY: setup demo lint compiled test test-fast test-sweep test-models
.PHONY: bench bench-production bench-adapters bench-admission bench-memory bench-images
.PHONY: bench-classifiers bench-hosted bench-quantized bench-gateway bench-operations soak fuzz load-tools
.PHONY: bench-reuse bench-latency bench-scaling bench-perplexity perf-analyzer install-check gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Install Python 3.11 or 3.12, or set PYTHON."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# The tests use only its packing code, which needs none of its many dependencies.
	$(BIN)/pip install --constraint constraints.txt --no-deps autoawq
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

# So that no test waits for the CPU kernels to compile, and no process compiles Loraplex's sources.
compiled: setup
	$(BIN)/python -m compileall -q backend client
	$(BIN)/python -m loraplex.kernels.cpu

# Threads that spin while they wait would starve the other test process.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4

test: setup
	$(MAKE) --jobs 2 compiled .venv/deploy-tools lint
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m 'not install and not sweep' $(ARGS)

test-fast: compiled .venv/deploy-tools
	$(BIN)/ruff check .
	$(PYTEST) --dist loadfile --fast $(ARGS)

# The further cases of tests that `make test` runs on a representative one.
test-sweep: compiled
	$(PYTEST) -m sweep $(ARGS)

# A tiny twin of every model type in transformers. It rewrites docs/model-types.md.
test-models: compiled
	OMP_WAIT_POLICY=passive $(BIN)/python -m tests.models.survey $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks.standard $(ARGS)

bench-hosted: setup
	$(BIN)/python -m benchmarks.hosted $(ARGS)

bench-quantized: setup
	$(BIN)/python -m benchmarks.quantized $(ARGS)

bench-classifiers: setup
	$(BIN)/python -m benchmarks.classifiers $(ARGS)

bench-gateway: setup
	$(BIN)/python -m benchmarks.gateway $(ARGS)

bench-operations: setup
	$(BIN)/python -m benchmarks.operations $(ARGS)

bench-production: setup .venv/deploy-tools
	$(BIN)/python -m benchmarks.production $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.billing

fuzz: setup
	LORAPLEX_FUZZ_EXAMPLES=10000 $(BIN)/pytest -n auto tests/parsers

load-tools: setup
	$(BIN)/python -m benchmarks.load_tools

bench-latency: setup
	$(BIN)/python -m benchmarks.latency

bench-scaling: setup
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-perplexity: setup
	$(BIN)/python -m benchmarks.perplexity

bench-adapters: setup
	$(BIN)/python -m benchmarks.many_adapters $(ARGS)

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
		--ignore tests/kernels/test_targets.py --ignore tests/engine/test_embeddings.py \
		$$($(GPU_PYTHON) -c 'import xdist; print("-n auto --maxprocesses 14")' 2>/dev/null)
	$(GPU_PYTHON) -m benchmarks.gpu_kernels
	$(GPU_PYTHON) -m benchmarks.gpu_engine
