# Every target sets up what it needs: Python packages in .venv, other programs in .tools.

PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin

NATIVE := $(shell find kernels -name '*.cpp' -o -name '*.h')
CSHARP_STUBS := clients/dotnet/src/Draftline.Client/Generated
PIP := $(BIN)/pip install --constraint constraints.txt
DOTNET_FORMAT := scripts/dotnet.sh format whitespace clients/dotnet --folder
# Workers share the cores, so a thread that waits must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install serve test lint format proto proto-check triton-check dotnet-check dotnet-lint \
	gpu-check bench tools clean

install: .venv/installed

serve: install
	$(BIN)/draftline serve $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

# Part of `test`.
triton-check: install .venv/dev-installed
	$(PYTEST) tests/triton $(ARGS)

# Part of `test`. It covers the whole package only where NuGet answers, or NUGET_FEED names another feed.
dotnet-check: install .venv/dev-installed dotnet-lint
	$(PYTEST) tests/dotnet $(ARGS)

# The analyzers and the rules of style run in the build.
dotnet-lint: tools
	@rm -rf build/csharp-stubs && scripts/dotnet-stubs.sh build/csharp-stubs
	@diff -ru $(CSHARP_STUBS) build/csharp-stubs \
		|| { echo 'The C# stubs are out of date: run `make proto`.' >&2; exit 1; }
	$(DOTNET_FORMAT) --verify-no-changes

# Installs nothing, since GPU machines often have no network. It needs PyTorch with CUDA, Triton,
# transformers, pytest and hypothesis: in .venv, or else in $(PYTHON).
gpu-check:
	PYTHONPATH=engine:kernels $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py $(ARGS)

# Takes one to two hours on two cores, and rewrites the figures in docs/performance.md.
bench: install .venv/bench-installed .peers/installed
	$(BIN)/python benchmarks/bench.py $(ARGS)

lint: install .venv/dev-installed tools proto-check dotnet-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	buf lint protos
	buf format --diff --exit-code protos
	shellcheck .ci/run scripts/*.sh
	clang-format --dry-run --Werror $(NATIVE)
	scripts/tidy.sh

format: .venv/dev-installed tools
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	buf format --write protos
	clang-format -i $(NATIVE)
	$(DOTNET_FORMAT)

proto: .venv/dev-installed tools
	scripts/stubs.sh server
	scripts/dotnet-stubs.sh $(CSHARP_STUBS)

proto-check: .venv/dev-installed
	@rm -rf build/stubs && scripts/stubs.sh build/stubs
	@diff -ru -x __init__.py -x __pycache__ server/draftline/v1 build/stubs/draftline/v1 \
		|| { echo 'The stubs are out of date: run `make proto`.' >&2; exit 1; }

tools:
	@scripts/tools.sh

clean:
	rm -rf .venv .tools .peers build

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	@scripts/prerequisites.sh $(PYTHON)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/dev-installed: requirements-dev.txt constraints.txt | .venv/installed
	$(PIP) --requirement requirements-dev.txt
	@touch $@

.venv/bench-installed: | .venv/installed
	$(PIP) matplotlib
	@touch $@

# A CUDA build of torchvision comes along, and would break OpenVINO's export beside a CPU build of torch.
.peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --constraint constraints.txt --requirement $<
	.peers/bin/pip uninstall --yes torchvision
	.peers/bin/opt_in_out --opt_out
	@touch $@
