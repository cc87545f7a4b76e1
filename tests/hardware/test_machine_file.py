import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.files import BadFileError
from pytest_mlx.hardware.detect import SYSCTL_TYPES, detect, read_machine_file

MACHINES = Path(__file__).parents[1] / "data" / "machines"
SAMPLE = MACHINES / "m4-max-32-cores.json"


@pytest.mark.parametrize("source", sorted(MACHINES.iterdir()), ids=lambda path: path.stem)
def test_round_trip(source, tmp_path):
    copy = tmp_path / "copy.json"
    copy.write_text(read_machine_file(source).to_json())
    assert json.loads(copy.read_text()) == json.loads(source.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(encoding, tmp_path):
    path = tmp_path / "machine.json"
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert read_machine_file(path) == read_machine_file(SAMPLE)


def test_figures_pasted_as_text_and_keys_of_a_later_release(tmp_path):
    path = tmp_path / "machine.json"
    sysctl = {"machdep.cpu.brand_string": " apple m4 max\n", "hw.memsize": "38654705664", "hw.new": []}
    path.write_text(json.dumps({"format": 1, "system": "darwin", "sysctl": sysctl, "gpu": None, "new": 1}))
    hardware = detect(read_machine_file(path))
    assert (hardware.chip_name, hardware.total_memory_gb, hardware.gpu_cores) == ("M4 Max", 36, 32)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"format": 1, "sys', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 200_000, "not valid JSON"),
        (b"[]", "does not hold a JSON object"),
        (b"{}", 'no "format"'),
        (b'{"format": true}', '"format" is True'),
        (b'{"format": 2}', "format 2, newer"),
        (b'{"format": 1, "results": []}', "is a result file"),
        (b'{"format": 1, "sysctl": []}', "`object`.*sysctl"),
        (b'{"format": 1, "system": 3}', "`str.*system"),
        (b'{"format": 1, "gpu_core_count": -1}', "`int.*gpu_core_count"),
        (b'{"format": 1, "gpu_core_count": true}', "`int.*gpu_core_count"),
        (b'{"format": 1, "gpu": {"memory_size": NaN}}', '"memory_size" must be a finite number'),
        (b'{"format": 1, "mlx": {"backend": "vulkan"}}', "metal.cuda.cpu.*backend"),
        (b'{"format": 1}' + b" " * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(content, cause, tmp_path):
    path = tmp_path / "machine.json"
    path.write_bytes(content)
    with pytest.raises(BadFileError, match=cause) as error:
        read_machine_file(path)
    assert str(path) in str(error.value)


FACTS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("Apple M3 Max")
SECTIONS = st.dictionaries(
    st.sampled_from([*SYSCTL_TYPES, "device_name", "memory_size", "source"]), FACTS, max_size=2
)
KEYS = st.sampled_from(
    ["system", "machine", "gpu_core_count", "sysctl", "gpu", "power", "host", "mlx", "nvml"]
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, FACTS | SECTIONS, max_size=3))
def test_any_document_is_detected_or_refused_by_name(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "generated-machine.json"
    path.write_text(json.dumps({"format": 1, **document}))
    try:
        outcome = detect(read_machine_file(path)).chip_name
    except BadFileError as error:
        outcome = str(error).partition(": ")[0]
    assert outcome in ("Unknown", "M3 Max", str(path))
