# Each target sets up what it needs, in $(VENV). It takes Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 4
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
SOURCES := $(shell find client broker flow bench -type f ! -name '*.pyc' ! -name '*.so')
INPUTS := pyproject.toml setup.py constraints.txt $(filter %.c,$(SOURCES))
# The editable install runs the hot path as plain Python. This prefix runs it as users get it.
BUILT := $(VENV)/compiled
COMPILED := env PYTHONPATH=$(abspath $(BUILT))

.PHONY: demo test compiled-check lint format reference site faults fuzz kill-rounds cluster-faults soak dax-check upgrade-check compat bench-check bench-broker bench-cluster bench-console bench-flow bench-kernels bench-loader bench-share gpu-check volcano-check constraints

demo: $(VENV)/.demo
	$(BIN)/headrace demo

# These plant delays and must see no others, so they have the machine to themselves.
ALONE := $(addprefix tests/profiling/,test_ddp.py test_diagnosis.py test_gpu_waits.py)
# `make test` leaves these and ALONE out, and `make test ALL=1` runs them too, as CI does. They start
# clusters or outside servers, inject faults, compile a wheel, or take many seconds for each case.
SLOW := $(addprefix tests/,bench cluster compat deploy faults fuzz gpu limits objects upkeep \
	test_packaging.py access/test_kafka_listener.py broker/test_compaction.py docs/test_examples.py \
	client/test_resume.py client/test_round_trips.py flow/test_processors.py flow/test_store.py \
	web/test_console_facts.py \
	$(foreach name,combinations dataset_examples frameworks retention torch,streams/test_$(name).py))
PYTEST := $(BIN)/python -m pytest -q $(FLAGS)
IN_PARALLEL := -n $(JOBS) --dist loadfile --no-loadscope-reorder $(addprefix --ignore=,$(ALONE))

test: $(VENV)/.dev
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else ifdef ALL
	$(PYTEST) $(IN_PARALLEL)
	$(PYTEST) $(ALONE)
else
	$(PYTEST) $(IN_PARALLEL) $(addprefix --ignore=,$(SLOW))
endif

# The broker's tests, with the hot path compiled. Faults cannot be planted in compiled code.
compiled-check: $(VENV)/.dev $(BUILT)
	$(COMPILED) $(BIN)/python -m pytest -q -n $(JOBS) --dist loadfile -k 'not planted' \
		$(addprefix tests/,access broker client cluster events faults fuzz limits log objects schemas streams upkeep web)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

reference: $(VENV)/.dev
	$(BIN)/python docs/tools/reference.py

# The manual, in site/. `mkdocs serve` shows it, with its search.
site: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# The power-cut simulation with many more seeds than `test` gives it.
faults: $(VENV)/.dev
	$(BIN)/python -m pytest tests/faults/test_simulator.py --seeds 10000 -q -n auto -k 'not object_storage'
	$(BIN)/python -m pytest tests/faults/test_simulator.py tests/log --seeds 100 -q -n auto -k 'object_storage or a_cut_survives'

# kill -9 under idempotent and transactional load, many more times than `test` does it.
kill-rounds: $(VENV)/.dev $(BUILT)
	$(COMPILED) $(BIN)/python -m pytest tests/faults/test_kill_rounds.py --rounds 200

# Three brokers in network namespaces, through 100 faults. Needs etcd, SeaweedFS, ip and nft.
cluster-faults: $(VENV)/.dev $(BUILT)
	$(COMPILED) unshare --map-root-user --net $(BIN)/python -m pytest tests/faults/cluster -m namespaces $(ARGS)

# Power cuts on a DAX mount, in QEMU. Needs Debian 12 with qemu-system-x86, cpio and libpmem1. It
# downloads a kernel and busybox-static, unless DAX_PACKAGES names a folder with their .deb files.
dax-check: $(VENV)/.dev
	$(BIN)/python -m pytest tests/faults/dax -m dax --no-skips $(ARGS)

# The last release's folders, backups and stream states under today's code, and a rolling upgrade.
# Needs etcd, etcdctl, SeaweedFS and the project's Git history.
upgrade-check: $(VENV)/.dev
	$(BIN)/python -m pytest tests/upgrade -m upgrade --no-skips $(ARGS)

# Twenty minutes of mixed load, or SOAK_MINUTES, with memory and descriptors watched.
soak: $(VENV)/.dev
	$(BIN)/python -m pytest tests/limits -m soak

# The fuzzers, for about ten minutes.
fuzz: $(VENV)/.dev
	$(BIN)/python -m pytest tests/fuzz --seeds 200

# The clients that need Go and Node, then the others, with more seeds beside Apache Kafka.
compat: $(VENV)/.dev $(BUILT)
	$(COMPILED) $(BIN)/python -m pytest -m more_clients --no-skips
	$(COMPILED) $(BIN)/python -m pytest tests/compat -m 'not more_clients' --no-skips --seeds 20

# That the longest benchmarks still run. CI leaves them out, to end in time on a slow host.
bench-check: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python -m pytest -m contest --no-skips

bench-broker: $(VENV)/.demo $(BUILT)
	$(COMPILED) $(BIN)/headrace bench broker $(ARGS)

bench-cluster: $(VENV)/.demo $(BUILT)
	$(COMPILED) $(BIN)/headrace bench cluster $(ARGS)

bench-console: $(VENV)/.demo
	$(BIN)/headrace bench console $(ARGS)

bench-flow: $(VENV)/.dev
	$(BIN)/headrace bench flow $(ARGS)

bench-kernels: $(VENV)/.dev
	$(BIN)/python -m pytest tests/bench/test_kernels.py --benchmark-enable --benchmark-columns=median

bench-loader: $(VENV)/.bench
	$(BIN)/headrace bench loader $(ARGS)

bench-share: $(VENV)/.bench
	$(BIN)/headrace bench share $(ARGS)

# Every test that needs a GPU, and the sharing benchmark. TensorFlow's and JAX's run if installed.
gpu-check: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python -m pytest -m gpu
	$(BIN)/headrace bench share $(ARGS)

# Needs etcd and kube-apiserver on the PATH, and CRDS=the folder config/crd/volcano/bases of Volcano.
volcano-check: $(VENV)/.dev
	VOLCANO_CRDS="$(CRDS)" $(BIN)/python -m pytest -m volcano --no-skips

# Pins what pip installed in $(VENV). PyTorch is left to whoever provides it.
constraints:
	$(BIN)/python -m pip freeze --local --exclude-editable | grep -viE '^(torch|torchvision|triton|nvidia-(cu|n).*|cuda-.*)==' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Headrace needs Python 3.11 or later; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(BUILT): $(INPUTS) $(SOURCES) | $(BIN)/python
	rm -rf build $@
	$(INSTALL) --no-deps --target $@ .

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench $(VENV)/.docs: $(VENV)/.%: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@
