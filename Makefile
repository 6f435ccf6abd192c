PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The tests mostly wait, so even two cores serve three workers.
WORKERS ?= 3

.PHONY: demo test test-root test-gpu test-parity soak lint manifests protos benchmark

demo: $(READY)
	$(BIN)/vgpu demo $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses $(WORKERS) $(ARGS)

# A real kubelet and containerd. Needs root, and the Debian packages in .ci/run.
# It has no workers, because its tests share one node. It can run beside `make test`.
test-root: $(READY)
	$(BIN)/pytest -m root $(ARGS)

# Skips without an NVIDIA GPU.
test-gpu: $(READY)
	$(BIN)/pytest tests/gpu -rs $(ARGS)

# Compares feasible nodes with kube-scheduler's on all cases, not only the quick subset.
test-parity: $(READY)
	PARITY_CASES=2000 CLAIM_CASES=500 $(BIN)/pytest tests/parity --timeout 3000 $(ARGS)

# 20,000 pods and 300 faults, with an auditor looking on. ARGS=--help lists the options.
soak: $(READY)
	$(BIN)/python -m tests.soak $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python -m benchmarks.drain --queues --bare $(ARGS)
	$(BIN)/python -m benchmarks.drain --queues --rule anti-affinity $(ARGS)
	$(BIN)/python -m benchmarks.drain --queues --rule spread $(ARGS)
	$(BIN)/python -m benchmarks.drain --queues --nodes 5000 --bound 50000 $(ARGS)
	$(BIN)/python -m benchmarks.steady
	$(BIN)/python -m benchmarks.meetings
	$(BIN)/python -m benchmarks.eviction
	$(BIN)/python -m benchmarks.large_gang
	$(BIN)/python -m benchmarks.racks
	$(BIN)/python -m benchmarks.autoscaling
	$(BIN)/python -m benchmarks.separate_jobs
	$(BIN)/python -m benchmarks.responsiveness
	$(BIN)/python -m benchmarks.responsiveness --nodes 5000
	$(BIN)/python -m benchmarks.awkward
	$(BIN)/python -m benchmarks.scrape
	$(BIN)/python -m benchmarks.agent
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.commands --nodes 5000

manifests: $(READY)
	$(BIN)/python -m tests.support.chart > manifests/vgpu.yaml

protos: $(READY)
	PATH=$(BIN):$$PATH python -m grpc_tools.protoc -Iprotos --python_out=protos \
	    --grpc_python_out=protos --mypy_out=protos --mypy_grpc_out=protos protos/vgpu_protos/*.proto

$(READY): pyproject.toml $(wildcard crds/*.yaml)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
