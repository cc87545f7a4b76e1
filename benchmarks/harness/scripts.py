"""The command line that every script in peers/ and studies/ shares."""

import argparse
import subprocess
import sys


def parser_for(docstring):
    parser = argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--smallest", action="store_true", help="only show that it runs: its figures mean nothing"
    )
    return parser


def parse(parser, **smallest):
    """Return the arguments. Under --smallest, these values replace the defaults."""
    if parser.parse_args().smallest:
        parser.set_defaults(**smallest)
    return parser.parse_args()


def run_benchmarks(file, docstring, smallest):
    """Run a script's own tests and exit. Under --smallest, only those that the -k expression selects."""
    options, flags = parser_for(f"{docstring}\nOther arguments go to pytest.").parse_known_args()
    if options.smallest:
        flags += ["-k", smallest, "--benchmark-max-time=0.01", "--benchmark-min-rounds=1"]
    # A new process, so that conftest.py sets the environment before anything is imported.
    sys.exit(
        subprocess.call([sys.executable, "-m", "pytest", file, "--mlx-bench", "--mlx-suite=off", *flags])
    )
