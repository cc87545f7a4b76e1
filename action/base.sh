#!/usr/bin/env bash
# Finds the commit to compare with, fetches what its checkout needs, and decides whether to run at all.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
cd "$root"
head=$(git rev-parse HEAD)

run_without_base() {
  echo "::notice title=pytest-mlx::$1, so the history judges this run."
  echo "run=true" >> "$GITHUB_OUTPUT"
  exit 0
}

# GitHub checks a pull request out as a merge. Its first parent may be newer than the base that the event names.
if [ "$GITHUB_EVENT_NAME" = pull_request ] && [ "$head" = "$GITHUB_SHA" ]; then
  BASE=$(git cat-file commit HEAD | awk '$1 == "parent" && !seen++ { print $2 }')
fi
if [[ $BASE =~ ^0*$ ]]; then run_without_base "There is no earlier commit"; fi

for depth in 2 64 2147483647; do # the last is git's number for all
  if git merge-base --is-ancestor "$BASE" HEAD 2> /dev/null; then break; fi
  if [ "$(git rev-parse --is-shallow-repository)" = true ]; then
    git fetch --quiet --no-tags --no-recurse-submodules --depth="$depth" origin "$head"
  fi
done
git cat-file -e "$BASE" 2> /dev/null || git fetch --quiet --no-tags --no-recurse-submodules origin "$BASE" || true
if ! base=$(git merge-base HEAD "$BASE"); then
  if [ "$GITHUB_EVENT_NAME" = push ]; then run_without_base "A forced push replaced the previous head"; fi
  echo "::error title=pytest-mlx::The base, $BASE, cannot be fetched, or shares no commit with this one."
  exit 1
fi

paths=(.)
while read -r pattern; do
  pattern=${pattern%$'\r'}
  if [ -n "$pattern" ]; then paths+=(":(exclude,glob)$pattern"); fi
done <<< "$SKIP_PATHS"
if [ "${#paths[@]}" -gt 1 ] && git diff-tree --quiet -r "$base" HEAD -- "${paths[@]}"; then
  echo "::notice title=pytest-mlx::Nothing is benchmarked: skip-paths covers every changed file."
  echo skipped > "$STATUS"
  exit 0
fi

git diff-tree -r -z "$base" HEAD | while read -r -d '' mode _ commit _ && IFS= read -r -d '' path; do
  if [ "$mode" = :160000 ] && [ -e "$path/.git" ] && ! git -C "$path" cat-file -e "$commit" 2> /dev/null; then
    git -C "$path" fetch --quiet --no-tags --depth=1 origin "$commit"
  fi
done
printf '%s\n' "run=true" "commit=$base" >> "$GITHUB_OUTPUT"
