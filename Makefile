# Each target sets up what it needs in .venv; only Python 3.11+ has to be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# MLX's Linux build: cpu or cuda. On a Mac neither adds anything.
BACKEND ?= cpu
# Further requirements for a new VENV, such as PINS="mlx==0.32.5".
PINS ?=
INSTALL := $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python

.PHONY: bench bench-serving test test-quick test-lowest test-readme test-scripts test-serving lint

bench: $(VENV)/.base-$(BACKEND)
	$(BIN)/pytest --mlx-bench --mlx-suite=only $(ARGS)

bench-serving: $(VENV)/.dev-$(BACKEND)
	$(BIN)/pytest --mlx-bench --mlx-suite=off benchmarks $(ARGS)

# Apart from the rest: once vLLM is imported, each garbage collection in a measurement takes half a second.
NEEDS_VLLM := tests/serving tests/vision
SERVING := tests/runtime $(NEEDS_VLLM)
# Each process would otherwise start numpy's and torch's thread pools, which spin on the other worker's core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --benchmark-disable
# Under PYTHONDONTWRITEBYTECODE, hundreds of child processes would each compile the source.
COMPILE := $(BIN)/python -m compileall -q pytest_mlx vllm_mlx
test: lint
	.ci/install-tools $(VENV)
	$(COMPILE)
ifdef ARGS
	$(PYTEST) --dist loadfile $(ARGS)
else
	$(PYTEST) --dist worksteal -p tests.without_torch $(addprefix --ignore=,$(SERVING))
	@# A file's tests share their engines and servers.
	$(PYTEST) --dist loadfile $(SERVING)
endif

# tests/conftest.py says which tests are quick. The workflows need further programs, and an example downloads.
NOT_QUICK := $(NEEDS_VLLM) tests/workflows examples
test-quick: $(VENV)/.quick-$(BACKEND)
	$(COMPILE)
	$(PYTEST) --dist worksteal -p tests.without_torch -m quick $(addprefix --ignore=,$(NOT_QUICK)) $(ARGS)

# The oldest releases that pyproject.toml accepts. mlx-lm needs a newer MLX, so the serving tests stay out.
LOWEST := "pytest==8.1.1" "pytest-benchmark==5.2.0" "mlx==0.31.0"
test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --quiet --system-certs --python $(VENV)/lowest --editable ".[$(BACKEND),dev]" $(LOWEST)
	$(VENV)/lowest/bin/pytest $(addprefix --ignore=,$(SERVING)) \
		--ignore=tests/workflows/test_lint.py --ignore-glob='tests/report/test_page*' $(ARGS)

# Fails if any of them was skipped, as they all are without vLLM.
test-serving: $(VENV)/.dev-$(BACKEND)
	$(BIN)/pytest -rfEs --junitxml=$(VENV)/serving.xml tests/serving tests/vision $(ARGS)
	grep -q ' skipped="0"' $(VENV)/serving.xml

test-scripts: $(VENV)/.dev-$(BACKEND)
	$(BIN)/python -m benchmarks.smoke

test-readme: $(VENV)/.dev-$(BACKEND)
	$(BIN)/pytest tests/workflows/with_install.py

lint: $(VENV)/.dev-$(BACKEND)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	MACOSX_DEPLOYMENT_TARGET=14 $(BIN)/uv pip compile --quiet --system-certs --python $(BIN)/python \
		--python-platform aarch64-apple-darwin --all-extras pyproject.toml > /dev/null

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.base-$(BACKEND): pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$(BACKEND)]" $(PINS)
	@touch $@

$(VENV)/.quick-$(BACKEND): pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$(BACKEND),dev,runtime-dev]" $(PINS)
	@touch $@

$(VENV)/.dev-$(BACKEND): pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$(BACKEND),vllm,vision,dev,vllm-dev]" $(PINS)
	@touch $@
