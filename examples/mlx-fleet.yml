# In place of mlx-workflow.yml: every test and the built-in suite on several Macs, and a check that each test ran somewhere.
# It installs with uv, so uv.lock must have MLX.
name: MLX

on:
  push:
    branches: [main]
  pull_request:
  merge_group:

concurrency:
  group: mlx-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

permissions:
  contents: read

jobs:
  bench:
    strategy:
      fail-fast: false
      matrix:
        # To add your own Macs, set the repository variable MLX_RUNNERS to a list like
        #   [{"labels": "macos-15"}, {"labels": ["self-hosted", "m4-max"], "expect": "M4 Max"}]
        # A pull request from a fork always gets the hosted list below.
        runner: >-
          ${{ fromJSON(
          (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
          && vars.MLX_RUNNERS
          || '[{"labels": "macos-15"}, {"labels": "macos-26"}]') }}
    runs-on: ${{ matrix.runner.labels }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v10.0.1
        with:
          python-version: "3.12"
      - name: Install the project
        run: uv sync --locked # into .venv, where the action finds it
      - uses: OWNER/pytest-mlx@main
        with:
          all-tests: true
          skip-paths: "" # coverage needs a result from every runner
          args: --mlx-suite=on ${{ matrix.runner.expect && format('"--mlx-expect={0}"', matrix.runner.expect) || '' }}

  publish:
    needs: bench
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read
      contents: write
      pull-requests: write
    steps:
      - uses: OWNER/pytest-mlx@main
        id: mlx
        with:
          mode: publish
      - name: Find the tests that no runner ran
        # A fork's pull request misses your own Macs, which is not its author's fault.
        continue-on-error: ${{ github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name != github.repository }}
        env:
          RESULTS: ${{ steps.mlx.outputs.results }}
        run: pytest-mlx coverage "$RESULTS"/*.json
