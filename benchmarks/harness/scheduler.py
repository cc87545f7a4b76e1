"""A small scheduler that drives the runtime as vLLM's does, for machines where vLLM is not installed.

It has chunked prefill, a prefix cache that can be hit in the step that fills it, preemption, and one step of
lookahead. It caches prompts only, and requests end by length only.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool
from vllm_mlx.runtime.runner import Runner
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence

BLOCK_SIZE = 16


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    options: SamplingOptions = field(default_factory=SamplingOptions)
    output: list[int] = field(default_factory=list)


class Blocks:
    """Reference-counted blocks. A free one keeps its content, and can be hit, until it is reused."""

    def __init__(self, count):
        self.free = OrderedDict.fromkeys(range(NULL_BLOCK + 1, count))
        self._users = [0] * count
        self._by_content = {}
        self._content = {}

    def find(self, contents):
        found = []
        for content in contents:
            if content not in self._by_content:
                break
            found.append(self._by_content[content])
        return found

    def hold(self, blocks):
        for block in blocks:
            self._users[block] += 1
            self.free.pop(block, None)

    def take(self, count):
        taken = [self.free.popitem(last=False)[0] for _ in range(count)]
        for block in taken:
            self._users[block] = 1
            self._by_content.pop(self._content.pop(block, None), None)
        return taken

    def publish(self, blocks, contents):
        for block, content in zip(blocks, contents, strict=False):
            if self._by_content.setdefault(content, block) == block:
                self._content[block] = content

    def release(self, blocks):
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self.free[block] = None

    def forget(self):
        self._by_content.clear()
        self._content.clear()


def _contents(prompt):
    """A key for each full block, covering all that comes before it."""
    keys = [0]
    for end in range(BLOCK_SIZE, len(prompt) + 1, BLOCK_SIZE):
        keys.append(hash((keys[-1], *prompt[end - BLOCK_SIZE : end])))
    return keys[1:]


class Scheduler:
    def __init__(self, model, pool_tokens, workspace_tokens=None, step_tokens=8192):
        count = pool_tokens // BLOCK_SIZE + 1
        workspace_tokens = pool_tokens if workspace_tokens is None else workspace_tokens
        pool = BlockPool(model.layers, count, BLOCK_SIZE)
        self.runner = Runner(model, pool, workspace_tokens * model.kv_bytes_per_token)
        self.blocks = Blocks(count)
        self.hit_tokens = 0
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._waiting = deque()
        self._running = {}
        self._unread = None

    def generate(self, requests):
        self.submit(requests)
        while self.step():
            pass
        return [request.output for request in requests]

    def submit(self, requests):
        self._waiting.extend(requests)

    def step(self):
        """Queue a step, then read the one before it. False when there was nothing left to queue."""
        counts = self._schedule()
        queued = None
        if counts:
            self.runner.forward(counts)
            output = self.runner.sample()
            queued = output, [self._running[row] for row in output.rows]
        self._read()
        self._unread = queued
        return bool(counts)

    def abort(self):
        self._read()
        self._waiting.clear()
        for sequence in list(self._running):
            self._retire(sequence)

    def _read(self):
        if self._unread:
            output, requests = self._unread
            for request, token in zip(requests, output.tokens(), strict=True):
                request.output.append(token)
        self._unread = None

    def _schedule(self):
        for sequence, request in list(self._running.items()):
            if sequence.output_length == request.max_tokens:
                self._retire(sequence)
        counts, budget, preemptions = {}, self._step_tokens, self.preemptions
        for sequence in list(self._running):
            count = min(sequence.length - sequence.computed, budget)
            while sequence in self._running and not self._grow(sequence, count):
                self._preempt(next(reversed(self._running)))
            if count and sequence in self._running:
                counts[sequence.id] = count
                budget -= count
        while self._waiting and budget and self.preemptions == preemptions and (sequence := self._admit()):
            counts[sequence.id] = min(sequence.length - sequence.computed, budget)
            budget -= counts[sequence.id]
            self._grow(sequence, counts[sequence.id])
        if self._waiting and not counts:
            raise MemoryError("the pool is too small for the next request")
        return counts

    def _admit(self):
        request = self._waiting[0]
        tokens = request.prompt + request.output
        scored = request.options.prompt_logprobs is not None
        hits = [] if scored else self.blocks.find(_contents(request.prompt[: len(tokens) - 1]))
        needed = -(-len(tokens) // BLOCK_SIZE) - sum(block not in self.blocks.free for block in hits)
        if needed > len(self.blocks.free):
            return None
        self._waiting.popleft()
        self.blocks.hold(hits)
        computed = len(hits) * BLOCK_SIZE
        self.hit_tokens += computed
        sequence = Sequence(str(id(request)), tokens, len(request.prompt), hits, computed, request.options)
        self._running[sequence] = request
        self.runner.add(sequence)
        return sequence

    def _grow(self, sequence, count):
        end = sequence.computed + count
        needed = -(-end // BLOCK_SIZE) - len(sequence.blocks)
        if needed > len(self.blocks.free):
            return False
        if needed:
            sequence.blocks += self.blocks.take(needed)
        if sequence.computed < sequence.prompt_length:
            self.blocks.publish(sequence.blocks, _contents(self._running[sequence].prompt[:end]))
        return True

    def _preempt(self, sequence):
        self._read()
        self._waiting.appendleft(self._running[sequence])
        self._retire(sequence)
        self.preemptions += 1

    def _retire(self, sequence):
        del self._running[sequence]
        self.runner.remove(sequence.id)
        self.blocks.release(sequence.blocks)
