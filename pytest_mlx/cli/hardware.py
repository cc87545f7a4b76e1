"""pytest-mlx hardware: this machine, or a machine file."""

import json
from argparse import Namespace

from pytest_mlx.cli import Project
from pytest_mlx.hardware.chips import extended_table
from pytest_mlx.hardware.detect import detect, read_machine_file
from pytest_mlx.hardware.probes import probe
from pytest_mlx.machine import describe, mlx_problem


def hardware(arguments: Namespace) -> int:
    snapshot = read_machine_file(arguments.file) if arguments.file else probe()
    if arguments.raw:
        print(snapshot.to_json())
        return 0
    project = Project()
    lines = project.ini.get("mlx_chips", "")
    try:
        chips = extended_table(lines if isinstance(lines, list) else str(lines).splitlines())
    except ValueError as error:
        raise ValueError(f"{project.inifile}: mlx_chips: {error}") from None
    found = detect(snapshot, chips)
    if arguments.json:
        print(json.dumps(vars(found), indent=1))
        return 0
    print(describe(found))
    for name, fact in vars(found).items():
        if fact:
            print(f"  {name:<22}{round(fact, 2) if isinstance(fact, float) else fact}")
    if found.mlx_error:
        print(mlx_problem(found))
    elif found.apple_silicon and not found.memory_bandwidth_gbs:
        print("The bandwidth is unknown: add this chip to mlx_chips.")
    return 0
