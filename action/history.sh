#!/usr/bin/env bash
# Checks out the history's branch, for the report, and adds the new runs to it.
set -euo pipefail
shopt -s nullglob
new_runs=("$UPLOADS"/new/*.json "$UPLOADS"/*/new/*.json) # a lone artifact gets no folder of its own

history=$(mktemp -d "$RUNNER_TEMP/mlx-history.XXXXXX")
cd "$history"
git init --quiet
git remote add origin "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
git config credential.helper '!gh auth git-credential'
git config user.name "github-actions[bot]"
git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
branch="refs/heads/$HISTORY_BRANCH"

check_out() {
  saved=$(git ls-remote origin "$branch")
  if [ -n "$saved" ]; then
    git fetch --quiet --depth=1 origin "$branch"
    git reset --quiet --hard FETCH_HEAD
  fi
}

check_out
echo "folder=$history" >> "$GITHUB_OUTPUT"
if [ "$SAVE" = false ] || [ "${#new_runs[@]}" = 0 ]; then exit 0; fi

# File names never collide, so a push that lost a race only has to start again from the winner's.
for _ in 1 2 3 4 5; do
  cp "${new_runs[@]}" .
  git add --all
  git diff --cached --quiet || git commit --quiet --message "Add the runs of $GITHUB_SHA"
  if git push --quiet origin "HEAD:$branch"; then exit 0; fi
  check_out
done
echo "::error title=pytest-mlx::The runs are not saved. This job needs \"contents: write\", and the history's branch no protection."
exit 1
