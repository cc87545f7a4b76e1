"""Others' published runs of mlx-lm on Macs, and their models at full size, built from configs alone.

As a script, it checks each model against its published parameter count and size. It computes no weights.

The runs are split by source, a repository or an issue thread, by a rule that was fixed before any was
estimated. Constants are fitted on the largest source, lablup/mlxcel (both its files, an M1 Ultra's and an
M5 Max's), and on mlx-lm's own table, which guided the method. Every other source is held out.
"""

import argparse
import contextlib
import csv
import importlib
import io
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import get_total_parameters, quantize_model

from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.hardware.machines import every_mac, read_machine

HERE = Path(__file__).parent
MODELS = tomllib.loads((HERE / "published_models.toml").read_text())
PARAMETER_TOLERANCE = 0.003  # the counts are published to three or four figures
MOST_TOKENIZER_MB = 45


@dataclass(frozen=True)
class Checkpoint:
    config: str = ""
    dtype: str = "bfloat16"
    dtype_known: bool = True
    bits: int | None = None
    group_size: int = 64
    mxfp4_experts: bool = False
    download: int | None = None
    vision_mb: int = 0
    unknown: str = ""  # why it cannot be built


@dataclass(frozen=True)
class PublishedRun:
    """One row of published_runs.csv. What its source does not give is None."""

    half: str  # "fit" or "held_out"
    machine: str  # as --mlx-estimate takes it
    model: str  # as build() takes it
    prompt_tokens: int | None
    generated_tokens: int | None
    prompt_tps: float | None
    generation_tps: float | None
    peak_gb: float | None
    server: bool  # measured through a server, with its overhead
    version: str
    source: str
    notes: str
    cores_known: bool  # if not, `machine` means the fewest GPU cores that fit, which may be too few
    excluded: str  # why its model cannot be established; empty for a row that can be used


def runs() -> list[PublishedRun]:
    """Return every row, with those that are `excluded`."""
    macs = [mac.hardware for mac in every_mac(builtin_chips())]
    found = []
    for row in csv.DictReader((HERE / "published_runs.csv").read_text().splitlines()):
        for key in ("prompt_tokens", "generated_tokens"):
            row[key] = int(row[key]) if row[key] else None
        for key in ("prompt_tps", "generation_tps", "peak_gb"):
            row[key] = float(row[key]) if row[key] else None
        row["server"] = row["server"] == "yes"

        hardware = read_machine(row["machine"], HERE, builtin_chips()).hardware
        alike = [mac for mac in macs if mac.chip == hardware.chip]
        if row["machine"].endswith("GB"):
            alike = [mac for mac in alike if mac.total_memory_gb == hardware.total_memory_gb]
        cores_known = "-core" in row["machine"] or len({mac.gpu_cores for mac in alike}) == 1

        published = checkpoint(row["model"])
        excluded = published.unknown
        if not published.dtype_known and hardware.chip.generation <= 2:
            excluded = "whether it is float16 or bfloat16 is not known, and that matters on an M1 or M2"
        found.append(PublishedRun(**row, cores_known=cores_known, excluded=excluded))
    return found


def checkpoint(model_name: str) -> Checkpoint:
    return Checkpoint(**MODELS["checkpoints"][model_name.rpartition("/")[2].lower()])


def config_of(name: str) -> dict:
    config = dict(MODELS["configs"][name])
    if "like" in config:
        return config_of(config.pop("like")) | config
    return config


def build(model_name: str) -> nn.Module:
    """Return the language model in its published type and quantization. Its weights are not evaluated."""
    published = checkpoint(model_name)
    if published.unknown:
        raise ValueError(f"{model_name}: {published.unknown}")
    config = config_of(published.config)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))

    may_cast = getattr(model, "cast_predicate", lambda path: True)

    def cast(path, array):
        if may_cast(path) and mx.issubdtype(array.dtype, mx.floating):
            return array.astype(getattr(mx, published.dtype))
        return array

    def keep_experts_in_mxfp4(path, layer):
        if isinstance(layer, SwitchLinear):
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return model.quant_predicate(path, layer)

    model.update(tree_map_with_path(cast, model.parameters()))
    if published.bits:
        predicate = keep_experts_in_mxfp4 if published.mxfp4_experts else None
        with contextlib.redirect_stdout(io.StringIO()):  # it prints the bits per weight
            quantize_model(model, config, published.group_size, published.bits, quant_predicate=predicate)
    model.eval()  # leaves training mode, and evaluates nothing
    return model


def check(model_name: str) -> bool:
    """Print a model's figures beside the published ones, and return whether they agree."""
    published, model = checkpoint(model_name), build(model_name)
    config = config_of(published.config)
    billions = get_total_parameters(model) / 1e9
    weight_bytes = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    agrees = abs(billions / config["billions"] - 1) < PARAMETER_TOLERANCE
    line = (
        f"{model_name:42} {billions:7.3f} of {config['billions']:7.3f} billion {weight_bytes / 1e9:8.3f} GB"
    )
    if published.download:
        rest_mb = (published.download - weight_bytes) / 1e6 - published.vision_mb
        agrees &= 0 < rest_mb < MOST_TOKENIZER_MB
        line += f", leaving {rest_mb:.0f} MB of the download for its tokenizer"
    print(line if agrees else f"{line}  DIFFERS")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smallest", action="store_true", help="check one small model")
    names = [name for name in MODELS["checkpoints"] if not checkpoint(name).unknown]
    if parser.parse_args().smallest:
        names = ["qwen3-0.6b-4bit"]
    differing = [name for name in names if not check(name)]
    rows = runs()
    for half in ("fit", "held_out"):
        usable = [row for row in rows if row.half == half and not row.excluded]
        uncertain = sum(not row.cores_known for row in usable)
        print(f"{half}: {len(usable)} runs, {uncertain} without their GPU cores")
    for row in rows:
        if row.excluded:
            print(f"excluded: {row.model} on {row.machine}: {row.excluded}")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
