# Copy this file to .github/workflows/mlx.yml. For OWNER, put the account that holds pytest-mlx.
name: MLX

on:
  push:
    branches: [main]
  pull_request:
  merge_group:

concurrency: # a pull request's new commit cancels its last run; every push runs
  group: mlx-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

permissions:
  contents: read

jobs:
  bench:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - name: Install the project
        run: pip install . "mlx[cpu]==0.32.5" # pinned, so that a release of MLX moves no trend
      - name: Estimate the full-size model
        uses: OWNER/pytest-mlx@main
        with: { estimate: M3 Max 64GB }
      - name: Check the outputs of the tiny one # needs a benchmark without requires_chip("M3 Max")
        if: ${{ !cancelled() }}
        uses: OWNER/pytest-mlx@main
        with: { count-only: true } # to fail on any changed output, add args: --mlx-fail-on=changed

  time: # optional; if you delete it, take it out of `needs` too
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - name: Install the project
        run: pip install . "mlx==0.32.5"
      - uses: OWNER/pytest-mlx@main

  publish: # the only job that may write; it runs none of the project's code
    needs: [bench, time]
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read # to find the jobs that gave no result
      contents: write # to save the runs of main
      pull-requests: write # to comment
    steps:
      - uses: OWNER/pytest-mlx@main
        with: { mode: publish }
