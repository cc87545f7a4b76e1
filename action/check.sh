#!/usr/bin/env bash
# Refuses bad inputs, and decides what the later steps share. Like the other scripts, it suits macOS's bash 3.2.
set -euo pipefail
shopt -s nocasematch

refuse() {
  echo "::error title=pytest-mlx::$1"
  exit 1
}

[[ $COUNT_ONLY =~ ^(true|false)$ ]] || refuse "count-only must be true or false."
[[ $ALL_TESTS =~ ^(true|false)$ ]] || refuse "all-tests must be true or false."
[[ $NAME =~ ^[A-Za-z0-9_][A-Za-z0-9_.-]*$ ]] || refuse "name may hold only letters, digits, _, . and -."
case $MODE in
  bench) job=bench ;;
  publish) job=publish ;;
  *) refuse "mode must be bench or publish." ;;
esac

save=false
case $GITHUB_EVENT_NAME in
  pull_request_target | workflow_run)
    [[ $job == publish ]] || refuse "$GITHUB_EVENT_NAME would give a fork's code a token that writes. Use pull_request."
    ;;
  push | schedule | workflow_dispatch)
    if [ "$GITHUB_REF" = "refs/heads/$DEFAULT_BRANCH" ]; then save=true; fi
    ;;
esac

# The runner empties this folder for each job, so the number tells one job's uses of the action apart.
use=1
while [ -e "$RUNNER_TEMP/mlx-results-$use" ]; do use=$((use + 1)); done
results="$RUNNER_TEMP/mlx-results-$use"
mkdir "$results"
if [ "$job" = bench ]; then
  echo stopped > "$results/$NAME.status" # until it is "skipped" or pytest's exit status
  echo "$JOB_ID" > "$results/$NAME.job"
fi
# Every call of a reusable workflow has the same NAME, but its jobs have ids of their own.
printf '%s\n' "mode=$job" "save=$save" "results=$results" "uploads=$RUNNER_TEMP/mlx-uploads-$use" \
  "artifact=mlx-result-$NAME-$JOB_ID-$use" >> "$GITHUB_OUTPUT"
