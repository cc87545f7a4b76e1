# Comments on pull requests from forks, whose own token cannot. Copy it to .github/workflows/, beside mlx.yml.
# Its token writes, so it must never check out or install the pull request.
name: MLX comment

on:
  workflow_run:
    workflows: [MLX]
    types: [completed]

permissions:
  actions: read # to download the results and list the jobs
  pull-requests: write

jobs:
  publish:
    if: >-
      github.event.workflow_run.event == 'pull_request'
      && github.event.workflow_run.head_repository.full_name != github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: OWNER/pytest-mlx@main
        with:
          mode: publish
