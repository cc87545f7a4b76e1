#!/usr/bin/env bash
# Writes the one comment of a pull request, or updates it.
set -euo pipefail
work=$(mktemp -d "$RUNNER_TEMP/mlx-comment.XXXXXX")
api="$GITHUB_API_URL/repos/$GITHUB_REPOSITORY"
export MARKER="<!-- pytest-mlx -->"
locked=false

finish() {
  echo "::$1 title=pytest-mlx::No comment: $2 The job summary has the result."
  exit 0
}

# A lock or a missing permission is no reason to fail a pull request. The reply is left in $work/reply.
call() {
  if gh api "$@" > "$work/reply" 2> "$work/error"; then return; fi
  cat "$work/error" >&2
  if [ "$locked" = true ] && grep -q 'HTTP 4' "$work/error"; then finish notice "the pull request is locked."; fi
  grep -q 'not accessible.*HTTP 403' "$work/error" || exit 1
  finish warning "give this job the permission \"pull-requests: write\"."
}

link="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$RUN_ID"
python3 -I "$GITHUB_ACTION_PATH/action/comment.py" "$RESULTS" "$HEAD_SHA" "$link" "$work/text"
{ echo "$MARKER" && cat "$work/text"; } > "$work/body"
cat "$work/text" >> "$GITHUB_STEP_SUMMARY"

if [ "$GITHUB_EVENT_NAME" = pull_request ] && [ "$HEAD_REPOSITORY" != "$GITHUB_REPOSITORY" ]; then
  finish notice "a fork's token cannot write. A second workflow, mlx-fork-comment.yml, can comment."
fi

# GitHub names the pull request. A number among the results would let a fork comment on any other.
call --method GET "$api/pulls" --raw-field state=open --raw-field "head=${HEAD_REPOSITORY%%/*}:$HEAD_BRANCH" \
  --jq '.[] | select(.head.sha == env.HEAD_SHA and (env.NUMBER == "" or env.NUMBER == "\(.number)")) | "\(.number) \(.locked)"'
pull=$(cat "$work/reply")
[[ $pull =~ ^[0-9]+\ [a-z]+$ ]] || finish notice "this commit is not the head of exactly one open pull request."
read -r number locked <<< "$pull"

call --paginate "$api/issues/$number/comments?per_page=100" \
  --jq '.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER))) | .id'
comment=$(head -n 1 "$work/reply")
if [ -n "$comment" ]; then
  call --method PATCH "$api/issues/comments/$comment" --field "body=@$work/body"
elif [ "$(cat "$RESULTS"/*.status 2> /dev/null | sort -u)" != skipped ]; then # else there is nothing to correct
  call --method POST "$api/issues/$number/comments" --field "body=@$work/body"
fi
