"""Runs every script in peers/ and studies/ at its smallest size, and fails if one does.

    python -m benchmarks.smoke [NAME ...]

A script takes --smallest, and then downloads nothing. One that has the line `NEEDS_GPU = True` is left out.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("peers", "studies")
AT_ONCE = 2
# Thread pools would spin on the other script's core.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GITHUB_STEP_SUMMARY": ""}


def find_scripts(root):
    return [path for folder in FOLDERS for path in sorted(root.glob(f"benchmarks/{folder}/[!_]*.py"))]


def passes(script):
    module = f"benchmarks.{script.parent.name}.{script.stem}"
    if "NEEDS_GPU = True" in script.read_text(encoding="utf-8").splitlines():
        print(f"{module}: left out, as it needs a GPU", flush=True)
        return True
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", module, "--smallest"],
        cwd=script.parents[2],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    # A file with nothing but definitions also ends with status 0.
    if done.returncode or not done.stdout:
        output = done.stdout + done.stderr or "It printed nothing."
        print(f"{module}: FAILED with status {done.returncode}\n{output}", flush=True)
        return False
    print(f"{module}: passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main(words, root=ROOT):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a script, such as count_gate")
    names, scripts = parser.parse_args(words).names, find_scripts(root)
    if unknown := set(names) - {script.stem for script in scripts}:
        parser.error(f"no such script: {', '.join(sorted(unknown))}")
    chosen = [script for script in scripts if not names or script.stem in names]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = list(pool.map(passes, chosen))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
