#!/usr/bin/env bash
# Runs pytest. RESULTS gets NAME.json, NAME.status, NAME.upgrades and, under new/, the run to add to the history.
set -euo pipefail

# Only a branch that does not exist yet means no history: any other error stops the job.
saved=$(git ls-remote origin "refs/heads/$HISTORY_BRANCH")
mkdir -p "$HISTORY/runs"
if [ -n "$saved" ]; then
  git fetch --quiet --no-tags --depth=1 origin "refs/heads/$HISTORY_BRANCH"
  git -C "$(git rev-parse --show-toplevel)" archive FETCH_HEAD | tar -x -f - -C "$HISTORY/runs"
fi

flags=(--mlx-bench --mlx-suite=off "--mlx-history=$HISTORY" "--mlx-json=$RESULTS/$NAME.json")
flags+=("--ignore=$GITHUB_ACTION_PATH") # pytest-mlx's own tests, if it is a folder of the project
if [ "$ALL_TESTS" = false ]; then flags+=(-m mlx_benchmark); fi
read -r machine <<< "${ESTIMATE//[$'\r\n']/ }"
if [ -n "$machine" ]; then
  flags+=("--mlx-estimate=$machine")
elif [ "$COUNT_ONLY" = true ]; then
  flags+=(--mlx-count-only)
fi
if [ "$SAVE" = true ]; then flags+=(--mlx-save); fi
if [ -n "$BASE" ]; then flags+=("--mlx-against=$BASE"); fi

# The shell cannot split at quotes without also running what the text holds.
add_args='import os, shlex, sys; os.execvp(sys.argv[1], sys.argv[1:] + shlex.split(os.environ["ARGS"]))'
status=0
"$PYTHON" -I -c "$add_args" "$PYTHON" -m pytest "${flags[@]}" || status=$?

mkdir "$RESULTS/new"
find "$HISTORY" -maxdepth 1 -name '*.json' -newer "$RESULTS/$NAME.status" -exec cp {} "$RESULTS/new" \;
if [ "$GITHUB_EVENT_NAME" = pull_request ] && [ -f "$RESULTS/$NAME.json" ]; then
  "$PYTHON" -P "$GITHUB_ACTION_PATH/action/upgrades.py" "$RESULTS/$NAME.json" "$HISTORY/runs" "$BASE" "$BASE_IS_DEFAULT"
fi
echo "$status" > "$RESULTS/$NAME.status"
exit "$status"
