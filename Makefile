PYTHON ?= $(firstword $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null && echo $$p; done))
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard kernels/kvrelay_kernels/cpu/csrc/*)
# A build that fails is no error, since the library is optional. It must not leave the old one.
LIBRARY := kernels/kvrelay_kernels/cpu/*.so
# Much of a test's time is waiting, so there are more processes than a small machine has cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
BREAKING := $(BIN)/buf breaking proto --against proto/promised.binpb
AGENTS := build/tools/agents
TRAINERS := build/tools/trainers
# Which build of PyTorch to install: cuda where there is an NVIDIA driver, and otherwise cpu.
TORCH ?= $(if $(or $(wildcard /dev/nvidiactl),$(shell command -v nvidia-smi)),cuda,cpu)
# Empty stands for the index that pip is configured with.
TORCH_INDEX_URL ?= https://download.pytorch.org/whl/cpu

.PHONY: run install test test-all lint format bench gpu-check gpu-kit chaos everything fuzz soak simulate \
	rollout image proto docs clean

# ARGS goes to the command: make run ARGS="--http-port 8080", make test ARGS="-k stop".
run: install
	@exec $(BIN)/kvrelay up --ask "In one sentence, what is a relay race?" $(ARGS)

install: .venv/installed

test: .venv/installed-dev
	$(PYTEST) -m 'not thorough' $(ARGS)

test-all: .venv/installed-dev $(AGENTS)/installed $(TRAINERS)/installed
	$(PYTEST) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BREAKING)

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: install
	$(BIN)/python -m benchmarks.compare $(ARGS)

# With no .venv it takes the host's own Python and torch, and the kit.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu.check $(ARGS)

gpu-kit: install
	$(BIN)/python -m tests.gpu.check --pack-kit $(or $(ARGS),3.12)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos.faults $(ARGS)

everything: .venv/installed-dev
	$(BIN)/python -m tests.chaos.everything $(ARGS)

fuzz: .venv/installed-dev
	$(BIN)/python -m tests.fuzz $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m tests.chaos.soak $(ARGS)

simulate: .venv/installed-dev
	$(BIN)/python -m tests.simulation $(or $(ARGS),1000000)

rollout: .venv/installed-dev
	FULL_ROLLOUT=1 $(BIN)/pytest --timeout 900 -s tests/helm/test_running.py $(ARGS)

# make image IMAGE=registry/kvrelay TARGET=cuda ENGINE=podman
IMAGE = kvrelay
TARGET = cpu
ENGINE = docker
TAG = $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)$(if $(filter cuda,$(TARGET)),-cuda)
image:
	$(ENGINE) build --target $(TARGET) --tag $(IMAGE):$(TAG) $(ARGS) .

proto: .venv/installed-dev
	$(BREAKING)
	$(BIN)/buf build proto --exclude-source-info --output proto/promised.binpb
	$(BIN)/python proto/generate.py

docs: .venv/installed-dev
	$(BIN)/python -m docs.generate
	$(BIN)/mkdocs build --strict

clean:
	rm -rf .venv build *.egg-info clients/python/build clients/python/*.egg-info $(LIBRARY)

# The coding agents that tests/agents runs. Without npm, those tests skip.
$(AGENTS)/installed: tests/agents/package.json
	@mkdir -p $(AGENTS) && cp $< $(AGENTS)
	if command -v npm >/dev/null; then \
		npm install --prefix $(AGENTS) --ignore-scripts --no-audit --no-fund --no-update-notifier && touch $@; fi

# TRL for examples/grpo.py, and what it needs beyond the dev extra.
# Under a folder of any other name, dill tries to pickle all of pyarrow, and datasets fails.
$(TRAINERS)/installed: constraints.txt | $(BIN)/pip
	@rm -rf $(TRAINERS)
	$(PIP) --no-deps --target $(TRAINERS)/site-packages trl datasets dill multiprocess pandas pyarrow
	@touch $@

$(BIN)/pip:
	$(if $(PYTHON),,$(error kvrelay needs Python 3.11 to 3.14: install it, or set PYTHON))
	$(PYTHON) -m venv .venv

# On Linux, PyPI's torch brings several GB of CUDA libraries, so the CPU build goes in first and pip
# keeps it. Its dependencies come later, from the usual index. The Dockerfile does the same.
.venv/installed-torch: constraints.txt | $(BIN)/pip
ifeq ($(TORCH),cpu)
	@$(PIP) --no-deps --retries 0 --timeout 10 $(if $(TORCH_INDEX_URL),--index-url "$(TORCH_INDEX_URL)") torch \
		|| echo "Found no CPU build of torch, so pip takes its default one, of several GB on Linux."
else ifneq ($(TORCH),cuda)
	$(error TORCH is "$(TORCH)": give cpu or cuda)
endif
	@touch $@

.venv/installed: $(BUILD_INPUTS) | .venv/installed-torch
	@rm -f $(LIBRARY)
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: $(BUILD_INPUTS) | .venv/installed-torch
	@rm -f $(LIBRARY)
	$(PIP) --editable '.[dev]'
	@touch .venv/installed $@
