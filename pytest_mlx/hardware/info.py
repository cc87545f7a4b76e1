"""The description of a machine that everything else works from."""

from dataclasses import dataclass, field

from pytest_mlx.hardware.chips import Chip, parse_chip

GIB = 2**30
UNKNOWN_CHIP = "Unknown"


@dataclass(frozen=True)
class HardwareInfo:
    """What is not known is None. Memory is in GiB, bandwidth in decimal GB/s."""

    chip_name: str
    total_memory_gb: float | None
    memory_bandwidth_gbs: float | None
    gpu_cores: int | None
    device_name: str | None = None
    backend: str | None = None  # "metal", "cuda" or "cpu"; None when MLX does not start
    virtual: bool | None = None
    # The lowest bin that this machine may be. They differ from the figures above when the bin is uncertain.
    min_bandwidth_gbs: float | None = None
    min_gpu_cores: int | None = None
    system: str | None = None
    os_version: str | None = None
    model: str | None = None
    processor: str | None = None
    cpu_cores: int | None = None
    cpu_tiers: dict[str, int] = field(default_factory=dict, hash=False)
    gpu_memory_gb: float | None = None
    max_working_set_gb: float | None = None
    max_buffer_gb: float | None = None
    wired_limit_gb: float | None = None
    rosetta: bool = False
    power_source: str | None = None  # "ac", "battery" or "ups"
    low_power_mode: bool | None = None
    mlx_version: str | None = None
    mlx_error: str | None = None
    simulated: bool = False
    gpu_error: str | None = None  # why a GPU that MLX lists ran no kernel; the backend is then "cpu"
    nax: bool | None = None  # whether MLX can use an Apple GPU's matrix units (neural accelerators)

    @property
    def chip(self) -> Chip | None:
        """The name in parts: family, generation and tier."""
        return parse_chip(self.chip_name)

    @property
    def apple_silicon(self) -> bool:
        return self.chip is not None

    @property
    def macos(self) -> bool:
        return self.apple_silicon or (self.system or "").lower() == "darwin"

    @property
    def has_gpu(self) -> bool:
        return self.backend in ("metal", "cuda")

    @property
    def bandwidth_uncertain(self) -> bool:
        return self.min_bandwidth_gbs is not None and self.min_bandwidth_gbs != self.memory_bandwidth_gbs
