"""Whole servers as a client sees them: the same greedy chat requests, streamed over loopback, in float32.

`vllm serve` runs against `mlx_lm.server`, and with n-gram drafts against without.

python -m benchmarks.peers.serving_end_to_end
"""

import json
import random
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
from mlx_lm.convert import convert
from mlx_lm.utils import _download as download

from benchmarks.harness.models import save_tiny_chat_model
from benchmarks.harness.scripts import parse, parser_for
from benchmarks.harness.servers import mlx_lm_command, serve, vllm_command

NGRAM = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
SUBJECTS = ("bridges", "bees", "rivers", "bread", "glaciers", "clocks", "maps", "wool", "tides", "glass")
PARAGRAPHS = (
    "The town library opens at nine on weekdays and at ten on Saturdays. Readers may borow up to six books at"
    " a time, and each loan lasts three weeks. A book that someone else has asked for cannot be renewed. The"
    " reading room on the second floor is kept quiet, and food is not alowed there.",
    "To make the soup, chop two onions and fry them slowly in butter until they are soft. Add the carrots, a"
    " pinch of salt and a litre of water, and let it simer for half an hour. Blend it until it is smooth,"
    " then stir in the cream. It keeps for three days in the frige and freezes well.",
    "Our train left the coast early in the morning and climbed into the hills. By noon the fields had given"
    " way to pine forest, and there was snow beside the track. We changed at a small staton where nobody"
    " else got off. The second train was late, so we arived at the village long after dark.",
)


def user(text):
    return {"role": "user", "content": text}


def question(draw, subjects):
    return f"Write a long essay about {', '.join(draw.sample(SUBJECTS, subjects))} and their history."


def one_chat(server, turn):
    return [server.chat([user(question(random.Random(turn), 2))], 32)]


def steady_arrivals(server, turn, requests=8, seconds_apart=1.0):
    draw = random.Random(f"steady {turn}")
    with ThreadPoolExecutor(requests) as clients:
        replies = []
        for _ in range(requests):
            messages = [user(question(draw, draw.randint(2, 10)))]
            replies.append(clients.submit(server.chat, messages, draw.randint(8, 24)))
            time.sleep(seconds_apart)
        return [reply.result() for reply in replies]


def shared_prompt(server, turn):
    """Two conversations of two turns, one after the other, that begin with the same long system prompt."""
    system = {"role": "system", "content": f"Notes, part {turn}. {' '.join(PARAGRAPHS)}"}
    replies = []
    for subject in ("the library", "the soup"):
        messages = [system]
        for text in (f"Tell me about {subject}.", "Tell me more."):
            messages.append(user(text))
            replies.append(server.chat(messages, 6))
            messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def editing(server, turn):
    text = PARAGRAPHS[turn % len(PARAGRAPHS)]
    return [server.chat([user(f"Fix the spelling in this text, and change nothing else:\n\n{text}")], 64)]


def new_text(server, turn):
    return [server.chat([user(f"Write a story about {SUBJECTS[turn % len(SUBJECTS)]}.")], 40)]


def draft_counts(server):
    lines = server.get("/metrics").splitlines()
    names = [f"vllm:spec_decode_num_{kind}_tokens_total{{" for kind in ("accepted", "draft")]
    return np.array([sum(float(line.split()[-1]) for line in lines if line.startswith(n)) for n in names])


def tokens_per_second(replies):
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.tokens for reply in replies) / seconds


def percentiles(seconds):
    middle, high = np.percentile(seconds, [50, 99]) * 1e3
    return f"median {middle:.0f} ms, p99 {high:.0f} ms of {len(seconds)}"


def compare(servers, work, turns):
    """The servers take turns, and go first in turn. The second is the one that is judged."""
    runs = defaultdict(list)
    for turn in range(turns):
        for name in list(servers)[:: -1 if turn % 2 else 1]:
            runs[name].append(work(servers[name], turn))
    rates = {name: list(map(tokens_per_second, runs[name])) for name in servers}
    replies = {name: [reply for run in runs[name] for reply in run] for name in servers}
    ratios = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    same = [theirs.text.strip() == ours.text.strip() for theirs, ours in zip(*replies.values(), strict=True)]
    print(f"{work.__name__}: {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f});")
    print(f"  {sum(same)} of {len(same)} answers are the same")
    for name in servers:
        firsts = [reply.arrivals[0] - reply.sent for reply in replies[name]]
        gaps = [later - earlier for reply in replies[name] for earlier, later in pairwise(reply.arrivals)]
        print(f"  {name}: {median(rates[name]):.1f} tokens/s;", end=" ")
        print(f"first token: {percentiles(firsts)}; gap: {percentiles(gaps)}", flush=True)


def warm_up(server):
    """Alone and in a batch, as MLX compiles some kernels at their first use."""
    server.wait_until_ready()
    with ThreadPoolExecutor() as clients:
        list(clients.map(server.chat, ([user("Say: a b a b a b")], [user("Hello!")]), (8, 4)))


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3, help="how often each server does each kind of work")
    options = parse(parser, turns=1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = folder / "model"
        source = save_tiny_chat_model(folder / "tiny") if options.smallest else download(options.model)
        # mlx_lm.server has no option for the type. Given a name, convert would also want the model's card.
        convert(str(source), str(model), dtype="float32")
        commands = {
            "mlx_lm.server": mlx_lm_command(model),
            "vllm serve": vllm_command(model),
            "with drafts": vllm_command(model, f"--speculative-config={json.dumps(NGRAM)}"),
        }
        if options.smallest:  # starting vLLM is nearly all of the cost, so one server plays both parts
            del commands["vllm serve"]
        servers = [
            (name, stack.enter_context(serve(command, folder / f"{name}.log")))
            for name, command in commands.items()
        ]
        for _, server in servers:
            warm_up(server)
        theirs, ours, drafting = servers[0], ("vllm serve", servers[1][1]), servers[-1]
        for work in [one_chat] if options.smallest else [one_chat, steady_arrivals, shared_prompt]:
            compare(dict([theirs, ours]), work, options.turns)
        for work in (editing, new_text):
            before = draft_counts(drafting[1])
            compare(dict([ours, drafting]), work, options.turns)
            accepted, drafted = draft_counts(drafting[1]) - before
            print(f"  {accepted:.0f} of {drafted:.0f} drafted tokens were accepted", flush=True)


if __name__ == "__main__":
    main()
