"""The list of built-in benchmarks. Their names are ids in stored histories: never rename one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pytest_mlx.measure.bandwidth import DEFINITIONS, bandwidth_kernel, dispatch_kernel, sweep_sizes
from pytest_mlx.measure.compute import MATMUL_DTYPES, QUANTIZED_BITS, matmul_kernel, quantized_kernel
from pytest_mlx.measure.device import Target
from pytest_mlx.measure.kernel import Kernel
from pytest_mlx.measure.operators import OPERATORS, operator_kernel
from pytest_mlx.report.formatting import size


@dataclass(frozen=True)
class SuiteCase:
    kind: str
    name: str
    build: Callable[[], Kernel]

    @property
    def test_name(self) -> str:
        return f"test_{self.kind}[{self.name.replace(' ', '')}]"


def cases(target: Target, operators: bool = False) -> list[SuiteCase]:
    def large(name: str) -> Kernel:
        return bandwidth_kernel(name, target, target.array_bytes)

    return [
        *(SuiteCase("bandwidth", name, partial(large, name)) for name in DEFINITIONS),
        *(
            SuiteCase("sweep", size(one), partial(bandwidth_kernel, "add", target, one))
            for one in sweep_sizes(target)
        ),
        SuiteCase("dispatch", "latency", dispatch_kernel),
        *(SuiteCase("matmul", one, partial(matmul_kernel, target, one)) for one in MATMUL_DTYPES),
        *(
            SuiteCase("quantized", f"{bits}-bit", partial(quantized_kernel, target, bits))
            for bits in QUANTIZED_BITS
        ),
        *(
            SuiteCase("operator", name, partial(operator_kernel, name, target))
            for name in OPERATORS
            if operators
        ),
    ]
