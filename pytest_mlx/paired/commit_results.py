"""What workers have found at a commit, as the results that files and reports take."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from pytest_mlx.judge.trends import SMALLEST_WORK_STEP
from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.judge.work import WorkChange, weights_for
from pytest_mlx.paired import explanations
from pytest_mlx.paired.evidence import Evidence
from pytest_mlx.paired.messages import Offer
from pytest_mlx.report.verdict_text import with_verdict
from pytest_mlx.results.records import Against, Result, Run

OWN_CODE_ONLY = "what is measured lies in the benchmark's own files, which are the same at every commit"


def counted_result(offer: Offer) -> Result:
    assert offer.memory is not None
    return Result(
        offer.id,
        None,
        offer.device,
        workload=offer.workload,
        tolerance=offer.tolerance,
        work=offer.work,
        peak_memory_bytes=offer.memory.peak_bytes,
        input_memory_bytes=offer.memory.input_bytes,
        retained_memory_bytes=offer.memory.retained_bytes,
        cache_memory_bytes=offer.memory.cache_bytes,
        reason=OWN_CODE_ONLY if offer.only_borrowed_code else explanations.replaced_modules(offer),
    )


def compared_results(evidence: Evidence, base: str, run: Run) -> Iterator[Result]:
    """Yield a benchmark's result against the commit `base`, and then those of its rates."""
    if evidence.gap:
        yield Result(evidence.id, None, reason=explanations.reason(evidence))
        return
    weights = weights_for(evidence.offer.device, run)
    work = WorkChange(*evidence.work(), weights, SMALLEST_WORK_STEP, baseline_commit=base)
    result = replace(counted_result(evidence.offer), work=work.work)
    verdict = Verdict(memory=evidence.memory(), work=work, timed=False, against=Against(base, run.versions))
    verdict = replace(verdict, reason=explanations.shared_code(evidence))
    if evidence.offer.plan:
        result, verdict = _with_time(result, verdict, evidence, run)
    yield with_verdict(result, verdict, run)
    for rate in evidence.rates.values():
        if not rate.gap:
            result = Result(rate.id, None, result.device, workload=result.workload, rate_of=evidence.id)
            result = replace(result, items=1, unit=evidence.offer.rate_unit)
            yield with_verdict(*_with_time(result, Verdict(against=verdict.against), rate, run), run)


def with_seconds(result: Result, seconds: float | None) -> Result:
    per_second = 1 / seconds if seconds and result.rate_of else None
    return replace(result, seconds=seconds, items_per_second=per_second)


def _with_time(result: Result, verdict: Verdict, evidence: Evidence, run: Run) -> tuple[Result, Verdict]:
    seconds = statistics.median(sample for pair in evidence.pairs for sample in pair.change.samples)
    return with_seconds(result, seconds), evidence.with_time(
        replace(verdict, timed=True), seconds, run.versions
    )
