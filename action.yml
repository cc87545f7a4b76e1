name: pytest-mlx
description: Benchmark a change against its base with pytest-mlx, and comment on the pull request.

inputs:
  mode:
    description: '"bench" runs the benchmarks on one runner. "publish", in a later job, comments and saves for all runners.'
    default: bench
  args:
    description: More arguments for pytest, such as a folder. Quotes work as in a shell; nothing is expanded.
    default: ""
  estimate:
    description: A Mac, such as "M3 Max 64GB", for which to estimate the benchmarks at full size. A Linux runner will do.
    default: ""
  count-only:
    description: '"true" judges work, memory and outputs, and times nothing. A Linux runner will do.'
    default: "false"
  all-tests:
    description: '"true" also runs the tests that are not benchmarks.'
    default: "false"
  skip-paths:
    description: Patterns, one a line, from the repository's root. A change to these files alone is not benchmarked.
    default: |
      **/*.md
      **/*.rst
      docs/**
  python:
    description: The interpreter that has your project and MLX. By default, the active environment's, .venv's, Poetry's, or python3.
    default: ""
  working-directory:
    description: Where pytest runs.
    default: .
  history-folder:
    description: The folder of acceptances and saved runs, from the working directory.
    default: .mlx-bench
  history-branch:
    description: The branch that holds the saved runs.
    default: mlx-bench-history
  name:
    description: This runner's name among the results.
    default: ${{ github.job }}-${{ strategy.job-index }}
  jobs:
    description: For "publish", patterns for the names of the jobs that benchmark, one a line. The comment names those that fail.
    default: "*"

outputs:
  results:
    description: The folder of the result files, NAME.json for each runner that has one. A name that repeats gets a number.
    value: ${{ steps.check.outputs.results }}

# Inputs reach the scripts through the environment: an expression in `run` would be pasted in as code.
runs:
  using: composite
  steps:
    - name: Check the inputs
      id: check
      shell: bash
      env:
        MODE: ${{ inputs.mode }}
        NAME: ${{ inputs.name }}
        JOB_ID: ${{ job.check_run_id }}
        COUNT_ONLY: ${{ inputs.count-only }}
        ALL_TESTS: ${{ inputs.all-tests }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: bash "$GITHUB_ACTION_PATH/action/check.sh"

    - name: Fetch the base
      id: base
      if: steps.check.outputs.mode == 'bench'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        SKIP_PATHS: ${{ inputs.skip-paths }}
        STATUS: ${{ steps.check.outputs.results }}/${{ inputs.name }}.status
      run: bash "$GITHUB_ACTION_PATH/action/base.sh"

    - name: Find the interpreter
      id: python
      if: steps.base.outputs.run == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
      run: bash "$GITHUB_ACTION_PATH/action/python.sh"

    - name: Install pytest-mlx
      if: steps.base.outputs.run == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.path }}
      run: |
        if "$PYTHON" -m pip --version > /dev/null 2>&1; then
          "$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"
        elif command -v uv > /dev/null; then # uv's environments have no pip
          uv pip install --quiet --python "$PYTHON" "$GITHUB_ACTION_PATH"
        else
          "$PYTHON" -m ensurepip > /dev/null
          "$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"
        fi

    - name: Benchmark
      if: steps.base.outputs.run == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.path }}
        ARGS: ${{ inputs.args }}
        ESTIMATE: ${{ inputs.estimate }}
        BASE: ${{ steps.base.outputs.commit }}
        COUNT_ONLY: ${{ inputs.count-only == 'true' }}
        ALL_TESTS: ${{ inputs.all-tests == 'true' }}
        SAVE: ${{ steps.check.outputs.save }}
        BASE_IS_DEFAULT: ${{ github.event.pull_request.base.ref == github.event.repository.default_branch }}
        HISTORY: ${{ inputs.history-folder }}
        HISTORY_BRANCH: ${{ inputs.history-branch }}
        RESULTS: ${{ steps.check.outputs.results }}
        NAME: ${{ inputs.name }}
      run: bash "$GITHUB_ACTION_PATH/action/bench.sh"

    # A job that runs out of time counts as cancelled, and must still say that it stopped.
    - if: always() && steps.check.outputs.mode == 'bench'
      uses: actions/upload-artifact@v6
      with:
        name: ${{ steps.check.outputs.artifact }}
        path: ${{ steps.check.outputs.results }}

    # From here on the token may write. The results are only data, and none of the project's code runs.
    - if: steps.check.outputs.mode == 'publish'
      id: download
      uses: actions/download-artifact@v7
      with:
        pattern: mlx-result-*
        path: ${{ steps.check.outputs.uploads }}
        run-id: ${{ github.event.workflow_run.id || github.run_id }}
        github-token: ${{ github.event.workflow_run.id && github.token || '' }}

    # First, and with git alone, so that no other failure can lose them.
    - name: Save the runs
      id: history
      if: steps.check.outputs.mode == 'publish' && github.event_name != 'workflow_run'
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        SAVE: ${{ steps.check.outputs.save }}
        HISTORY_BRANCH: ${{ inputs.history-branch }}
        UPLOADS: ${{ steps.check.outputs.uploads }}
      run: bash "$GITHUB_ACTION_PATH/action/history.sh"

    - name: Install pytest-mlx alone
      id: install
      if: ${{ !cancelled() && steps.download.outcome == 'success' }}
      shell: bash
      run: |
        python3 -I -m venv "$RUNNER_TEMP/pytest-mlx"
        "$RUNNER_TEMP/pytest-mlx/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
        echo "$RUNNER_TEMP/pytest-mlx/bin" >> "$GITHUB_PATH"

    - name: Collect the results
      id: collect
      if: ${{ !cancelled() && steps.install.outcome == 'success' }}
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        JOBS: ${{ inputs.jobs }}
        UPLOADS: ${{ steps.check.outputs.uploads }}
        RESULTS: ${{ steps.check.outputs.results }}
        RUN_ID: ${{ github.event.workflow_run.id || github.run_id }}
      run: python3 -I "$GITHUB_ACTION_PATH/action/collect.py" "$UPLOADS" "$RESULTS" "$RUN_ID" "$JOBS"

    - name: Comment on the pull request
      if: >-
        !cancelled() && steps.collect.outcome == 'success'
        && (github.event_name == 'pull_request' || github.event.workflow_run.event == 'pull_request')
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        RESULTS: ${{ steps.check.outputs.results }}
        RUN_ID: ${{ github.event.workflow_run.id || github.run_id }}
        NUMBER: ${{ github.event.pull_request.number }}
        HEAD_SHA: ${{ github.event.workflow_run.head_sha || github.event.pull_request.head.sha }}
        HEAD_BRANCH: ${{ github.event.workflow_run.head_branch || github.event.pull_request.head.ref }}
        HEAD_REPOSITORY: ${{ github.event.workflow_run.head_repository.full_name || github.event.pull_request.head.repo.full_name }}
      run: bash "$GITHUB_ACTION_PATH/action/comment.sh"

    - name: Draw the report
      id: report
      if: ${{ !cancelled() && steps.collect.outcome == 'success' && steps.history.outputs.folder }}
      shell: bash
      env:
        HISTORY: ${{ steps.history.outputs.folder }}
        RESULTS: ${{ steps.check.outputs.results }}
      run: |
        shopt -s nullglob
        files=("$RESULTS"/*.json)
        if [ "${#files[@]}" = 0 ]; then exit 0; fi
        pytest-mlx report "$HISTORY" "${files[@]}" --html="$RUNNER_TEMP/mlx-report.html"
        echo "file=$RUNNER_TEMP/mlx-report.html" >> "$GITHUB_OUTPUT"

    - if: ${{ !cancelled() && steps.report.outputs.file }}
      uses: actions/upload-artifact@v6
      with:
        name: mlx-report
        path: ${{ steps.report.outputs.file }}
        overwrite: true
