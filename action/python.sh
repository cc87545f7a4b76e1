#!/usr/bin/env bash
# Finds the interpreter that has the project, unless PYTHON names it.
set -euo pipefail

find_environment() {
  if [ -n "${VIRTUAL_ENV:-}" ]; then echo "$VIRTUAL_ENV" && return; fi
  local root folder=${UV_PROJECT_ENVIRONMENT:-.venv}
  root=$(git rev-parse --show-toplevel)
  # The members of a workspace share the environment at its top.
  until [ -x "$folder/bin/python" ] || [ "$PWD" -ef "$root" ] || [ "$PWD" = / ]; do cd -P ..; done
  if [ -x "$folder/bin/python" ]; then cd "$folder" && pwd; fi
}

if [ -z "$PYTHON" ]; then
  environment=$(find_environment)
  # Poetry keeps its environments outside the project.
  if [ -z "$environment" ]; then environment=$(poetry env info --path 2> /dev/null) || environment=""; fi
  if [ -n "$environment" ]; then PYTHON="$environment/bin/python"; else PYTHON=python3; fi
fi
if ! path=$(command -v "$PYTHON"); then
  echo "::error title=pytest-mlx::There is no interpreter at $PYTHON. Name the project's in the input python."
  exit 1
fi

# pip refuses a system's own interpreter, such as Homebrew's, but not an environment that sees its packages.
is_managed='import os, sys, sysconfig
marker = os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
sys.exit(sys.prefix != sys.base_prefix or not os.path.exists(marker))'
if "$path" -I -c "$is_managed"; then
  "$path" -I -m venv --system-site-packages --without-pip "$RUNNER_TEMP/mlx-python"
  path="$RUNNER_TEMP/mlx-python/bin/python"
fi
echo "The benchmarks run under $path"
echo "path=$path" >> "$GITHUB_OUTPUT"
