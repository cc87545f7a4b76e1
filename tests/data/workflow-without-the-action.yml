# Copy this file to .github/workflows/mlx.yml, and set PYTEST_MLX.
name: MLX

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # Where pip gets pytest-mlx: a folder or a wheel in your repository, or a git+ URL.
  PYTEST_MLX: ./vendor/pytest-mlx
  # Saved runs live on a branch, because caches are evicted and artifacts expire.
  HISTORY_BRANCH: mlx-bench-history

defaults:
  run:
    shell: bash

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
          (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
          && vars.MLX_RUNNERS
          || '[{"labels": "macos-15"}, {"labels": "macos-26"}]') }}
    runs-on: ${{ matrix.runner.labels }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 2 # a pull request is checked out as a merge commit, whose first parent is the base
      - uses: actions/setup-python@v6
        if: runner.environment == 'github-hosted' # your own Macs need python3, 3.11 or later, on PATH
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python3 -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$PYTEST_MLX" .
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - &restore-history
        name: Restore the history
        run: |
          # Only a branch that does not exist yet means no history: any other error stops the job.
          found=$(git ls-remote origin "refs/heads/$HISTORY_BRANCH")
          mkdir -p .mlx-bench/runs
          if [ -n "$found" ]; then
            git fetch --quiet --depth=1 origin "refs/heads/$HISTORY_BRANCH"
            git archive FETCH_HEAD | tar -x -C .mlx-bench/runs
          fi
      - name: Test and benchmark
        env:
          EXPECT: ${{ matrix.runner.expect }}
          INDEX: ${{ strategy.job-index }}
        run: |
          flags=(--mlx-bench "--mlx-json=$RUNNER_TEMP/mlx/result-$INDEX.json")
          flags+=("--ignore=$PYTEST_MLX") # pytest-mlx's own tests, if it is a folder in your repository
          if [ -n "$EXPECT" ]; then flags+=("--mlx-expect=$EXPECT"); fi
          if [ "$GITHUB_EVENT_NAME" = push ]; then flags+=(--mlx-save); else flags+=("--mlx-against=HEAD^1"); fi
          pytest "${flags[@]}"
      - name: Gather the new run
        if: ${{ !cancelled() && github.event_name == 'push' }}
        run: |
          mkdir -p "$RUNNER_TEMP/mlx/new"
          find .mlx-bench -maxdepth 1 -name '*.json' -exec cp {} "$RUNNER_TEMP/mlx/new" \;
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: mlx-result-${{ strategy.job-index }}
          path: ${{ runner.temp }}/mlx
          overwrite: true

  # The only job that may write. It runs for the main branch alone, and runs none of the project's code.
  save:
    needs: bench
    if: ${{ !cancelled() && github.event_name == 'push' && github.ref == 'refs/heads/main' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - &download-results
        uses: actions/download-artifact@v7
        with:
          pattern: mlx-result-*
          merge-multiple: true
          path: ${{ runner.temp }}/mlx
      - name: Save the new runs
        run: |
          shopt -s nullglob
          runs=("$RUNNER_TEMP"/mlx/new/*.json)
          if [ "${#runs[@]}" = 0 ]; then exit 0; fi
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git switch --quiet --orphan "$HISTORY_BRANCH"
          cp "${runs[@]}" .
          git add -- *.json
          git commit --quiet --message "Add the runs of $GITHUB_SHA"
          # File names never collide, so a push that lost a race only has to be put on top and tried again.
          for _ in 1 2 3 4 5; do
            if git ls-remote --exit-code origin "refs/heads/$HISTORY_BRANCH"; then
              git pull --quiet --rebase origin "refs/heads/$HISTORY_BRANCH"
            fi
            if git push --quiet origin "HEAD:refs/heads/$HISTORY_BRANCH"; then exit 0; fi
          done
          exit 1

  report:
    needs: [bench, save]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install --quiet "$PYTEST_MLX"
      - *restore-history
      - *download-results
      - name: Write the report
        run: pytest-mlx report .mlx-bench "$RUNNER_TEMP"/mlx/result-*.json --html="$RUNNER_TEMP/mlx-report.html"
      - uses: actions/upload-artifact@v6
        with:
          name: mlx-report
          path: ${{ runner.temp }}/mlx-report.html
          overwrite: true
      - name: Find the tests that no runner ran
        # A fork's pull request misses your own Macs, which is not its author's fault.
        continue-on-error: ${{ github.event_name != 'push' && github.event.pull_request.head.repo.full_name != github.repository }}
        run: pytest-mlx coverage "$RUNNER_TEMP"/mlx/result-*.json
