# Each target sets up what it needs in .venv; only Python 3.11+ has to be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# MLX's Linux build: cpu or cuda. On a Mac neither adds anything.
BACKEND ?= cpu
INSTALL := $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python

.PHONY: bench bench-serving test lint

bench: $(VENV)/.base-$(BACKEND)
	$(BIN)/pytest --mlx-bench --mlx-suite=only $(ARGS)

bench-serving: $(VENV)/.dev-$(BACKEND)
	$(BIN)/pytest --mlx-bench --mlx-suite=off benchmarks $(ARGS)

test: lint
	.ci/install-tools $(VENV)
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev-$(BACKEND)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.base-$(BACKEND): pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$(BACKEND)]"
	@touch $@

$(VENV)/.dev-$(BACKEND): pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$(BACKEND),vllm,dev]"
	@touch $@
