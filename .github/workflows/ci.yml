name: CI

on:
  push:
    branches: [main]
  pull_request:
  merge_group:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  PINS: mlx==0.32.5 # so that a release of MLX cannot fail a pull request; one job takes the newest

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, python: "3.11", make: test }
          - { runner: macos-26, python: "3.13", make: test }
          - { runner: ubuntu-24.04, python: "3.11", make: test test-scripts }
          - { runner: ubuntu-24.04, python: "3.11", make: test-lowest }
          - { runner: macos-26, python: "3.13", make: test-readme test PINS=, newest: true }
    runs-on: ${{ matrix.runner }}
    continue-on-error: ${{ matrix.newest == true }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Set up Go, which builds actionlint
        uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - name: Lint and test
        env:
          TARGETS: ${{ matrix.make }}
        run: xargs make <<< "$TARGETS"

  # The test job has the newest vLLM on Linux, and none on a Mac.
  serving:
    strategy:
      fail-fast: false
      matrix:
        include:
          - runner: ubuntu-24.04
            vllm: vllm==0.35.0
          - runner: macos-26
            vllm: https://github.com/vllm-project/vllm/releases/download/v0.36.0/vllm-0.36.0%2Bcpu-cp312-cp312-macosx_11_0_arm64.whl
            # Two tensor-parallel ranks need more than this runner's 7 GB.
            args: --ignore=tests/serving/test_tensor_parallel.py
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Run the serving tests, with no skips
        env:
          VLLM: ${{ matrix.vllm }}
          ARGS: ${{ matrix.args }}
        run: make test-serving PINS="$PINS $VLLM"

  bench:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26, ubuntu-24.04]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Run pytest --mlx-bench
        run: make bench ARGS="--mlx-json=mlx-results/result.json --mlx-html=mlx-results/report.html"
      - name: Record the machine
        if: ${{ !cancelled() }}
        run: |
          mkdir -p mlx-results
          .venv/bin/pytest-mlx hardware --raw > mlx-results/machine.json
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: mlx-${{ matrix.runner }}
          path: mlx-results
          overwrite: true
