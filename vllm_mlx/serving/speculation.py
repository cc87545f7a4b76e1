"""vLLM's speculative decoding in the runtime's terms."""

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_mlx.runtime.adjustments import Bitmask
from vllm_mlx.runtime.drafting import NgramDrafter
from vllm_mlx.runtime.loading import family
from vllm_mlx.runtime.model import ServedModel, takes_ragged_rows


def make_drafter(config: VllmConfig, model: ServedModel) -> NgramDrafter | None:
    """None without --speculative-config, and a ValueError for a model that cannot verify drafts."""
    options = config.speculative_config
    if options is None:
        return None
    if model.recurrent:
        problem = "keep recurrent state, which cannot be rewound when a draft is rejected"
    elif not (model.ragged and takes_ragged_rows(model, tokens=5)):
        problem = "cannot mix positions in a pass"
    else:
        return NgramDrafter(
            options.num_speculative_tokens, options.prompt_lookup_min, options.prompt_lookup_max
        )
    raise ValueError(f"{family(model.module)} models {problem}. Leave out --speculative-config.")


def split_counts(config: VllmConfig, step: SchedulerOutput) -> tuple[dict[str, int], dict[str, int]]:
    """For each request, the known tokens to compute, and the most tokens that may be drafted after them.

    With asynchronous scheduling vLLM only reserves places, marked -1, and leaves the drafts to the worker.
    Without it, a grammar has masks only for the drafts that vLLM was given.
    """
    counts, slots = dict(step.num_scheduled_tokens), {}
    for request, draft in step.scheduled_spec_decode_tokens.items():
        counts[request] -= len(draft)
        slots[request] = len(draft) - (0 if config.scheduler_config.async_scheduling else draft.count(-1))
    return counts, slots


def masks_by_request(config: VllmConfig, grammar: GrammarOutput | None) -> dict[str, Bitmask]:
    """A grammar's masks, with a row for the next token and one for the token after each drafted one."""
    if grammar is None:
        return {}
    bitmask = grammar.grammar_bitmask
    masks = bitmask.reshape(-1, 1 + config.num_speculative_tokens, bitmask.shape[1])
    return dict(zip(grammar.structured_output_request_ids, masks, strict=True))
