"""A small scheduler that drives the runtime as vLLM's does, for machines where vLLM is not installed.

It has chunked prefill, a prefix cache that can be hit in the step that fills it, preemption, and one step of
lookahead. It frees blocks that leave a window, and keeps a recurrent state at the end of each chunk. It
reserves blocks for drafts if the runner has a drafter. It caches prompts only, and requests end by length.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool
from vllm_mlx.runtime.runner import Runner
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    options: SamplingOptions = field(default_factory=SamplingOptions)
    output: list[int] = field(default_factory=list)
    images: tuple = ()
    lora: object = None
    thinking: object = None


class Blocks:
    """Reference-counted blocks. A free one keeps its content, and can be hit, until it is reused."""

    def __init__(self, count):
        self.free = OrderedDict.fromkeys(range(NULL_BLOCK + 1, count))
        self.by_content = {}
        self._users = [0] * count
        self._content = {}

    @property
    def held(self):
        return len(self._users) - 1 - len(self.free)

    def hold(self, blocks):
        for block in blocks:
            self._users[block] += 1
            self.free.pop(block, None)

    def take(self, count):
        taken = [self.free.popitem(last=False)[0] for _ in range(count)]
        for block in taken:
            self._users[block] = 1
            self.by_content.pop(self._content.pop(block, None), None)
        return taken

    def publish(self, block, content):
        if block != NULL_BLOCK and self.by_content.setdefault(content, block) == block:
            self._content[block] = content

    def release(self, blocks):
        for block in reversed(blocks):
            if block != NULL_BLOCK:
                self._users[block] -= 1
                if not self._users[block]:
                    self.free[block] = None

    def forget(self):
        self.by_content.clear()
        self._content.clear()


@dataclass
class Running:
    request: Request
    contents: list[int]  # a key for each full block of the prompt, covering all that comes before it
    tables: list[list[int]]  # unlike the runtime's, these show which blocks were freed
    freed: int = 0  # the tokens computed when that was last done


class Scheduler:
    """`pool_tokens` is the length of a sequence that would fill the pool, were none of its blocks freed."""

    def __init__(self, model, pool_tokens, workspace_tokens=None, step_tokens=8192, block_size=None):
        self.layout = layout = Layout(model.layers, block_size)
        count = pool_tokens // layout.block_size * len(layout.groups) + 1
        workspace_tokens = pool_tokens if workspace_tokens is None else workspace_tokens
        workspace_bytes = workspace_tokens * len(layout.groups) * layout.block_bytes // layout.block_size
        self.runner = Runner(model, BlockPool(layout, count), workspace_bytes)
        self.blocks = Blocks(count)
        self.hit_tokens = 0
        self.preemptions = 0
        self.drafted = self.accepted = 0
        self._step_tokens = step_tokens
        self._waiting = deque()
        self._running = {}
        self._unwritten = set()
        self._unread = None
        self._slots = {}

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
            self.runner.forward(counts, self._slots)
            output = self.runner.sample()
            queued = output, [self._running.get(row) for row in output.rows]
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
            output, rows = self._unread
            for running, tokens in zip(rows, output.tokens(), strict=True):
                if request := running and running.request:
                    request.output += tokens[: request.max_tokens - len(request.output)]
            self.drafted += sum(map(len, output.drafts))
            self.accepted += sum(len(tokens) - 1 for tokens in output.tokens())
        self._unread = None

    def _schedule(self):
        self._unwritten.clear()
        self._slots.clear()
        if self._unread and self._unread[0].drafts:
            self.runner.next_drafts()  # waits until the sequences have their lengths
        for sequence, running in list(self._running.items()):
            if sequence.output_length >= running.request.max_tokens:
                self._retire(sequence)
        counts, budget, preemptions = {}, self._step_tokens, self.preemptions
        for sequence in list(self._running):
            count = self._chunk(sequence, budget)
            drafter = self.runner.drafter
            if drafter and sequence.num_computed_tokens + count == sequence.length:
                self._slots[sequence.id] = drafter.tokens
            while count and sequence in self._running and not self._grow(sequence, count):
                self._preempt(next(reversed(self._running)))
            if count and sequence in self._running:
                counts[sequence.id] = count
                budget -= count
        while self._waiting and budget and self.preemptions == preemptions and (sequence := self._admit()):
            counts[sequence.id] = self._chunk(sequence, budget)
            budget -= counts[sequence.id]
            self._grow(sequence, counts[sequence.id])
        if self._waiting and not counts:
            raise MemoryError("the pool is too small for the next request")
        return counts

    def _chunk(self, sequence, budget):
        """With recurrent state, a prompt stops at the last block's end that a later request could hit."""
        start, end, size = sequence.num_computed_tokens, sequence.length, self.layout.block_size
        if self.runner.model.recurrent:
            stops = [(end - 1) // size * size, start + -start % size]
            end = min((stop for stop in stops if start < stop < end), default=end)
        return min(end - start, budget)

    def _first_needed(self, group, computed):
        """The first entry of a block table that the tokens after `computed` depend on."""
        reach = 1 if group.recurrent else computed if group.window is None else group.window - 1
        return max(computed - reach, 0) // self.layout.block_size

    def _find(self, contents):
        """Block tables for the longest prefix that every group has."""
        known = self.blocks.by_content
        found = [
            [known.get((index, content), NULL_BLOCK) for content in contents]
            for index in range(len(self.layout.groups))
        ]
        for count in range(len(contents), 0, -1):
            firsts = [
                self._first_needed(group, count * self.layout.block_size) for group in self.layout.groups
            ]
            if all(all(blocks[first:count]) for blocks, first in zip(found, firsts, strict=True)):
                return [
                    [NULL_BLOCK] * first + blocks[first:count]
                    for blocks, first in zip(found, firsts, strict=True)
                ]
        return [[] for _ in found]

    def _admit(self):
        request, size = self._waiting[0], self.layout.block_size
        tokens = request.prompt + request.output
        contents = [request.lora.digest if request.lora else 0]
        for end in range(size, len(request.prompt) + 1, size):
            images = (image.identifier for image in request.images if image.places[0] < end)
            contents.append(hash((contents[-1], *request.prompt[end - size : end], *images)))
        del contents[0]
        scored = request.options.prompt_logprobs is not None
        tables = self._find([] if scored else contents[: (len(tokens) - 1) // size])
        hits = [block for table in tables for block in table if block != NULL_BLOCK]
        needed = self.layout.blocks_needed(len(tokens), self._step_tokens)
        if needed - sum(block not in self.blocks.free for block in hits) > len(self.blocks.free):
            return None
        if not self._unwritten.isdisjoint(hits):
            return None
        self._waiting.popleft()
        self.blocks.hold(hits)
        computed = len(tables[0]) * size
        self.hit_tokens += computed
        sequence = Sequence(
            str(id(request)), tokens, len(request.prompt), list(map(list, tables)), computed, request.options
        )
        sequence.images, sequence.lora, sequence.thinking = request.images, request.lora, request.thinking
        self._running[sequence] = Running(request, contents, tables)
        self.runner.add(sequence)
        return sequence

    def _grow(self, sequence, count):
        running, size, start = self._running[sequence], self.layout.block_size, sequence.num_computed_tokens
        missing = -(-(start + count + self._slots.get(sequence.id, 0)) // size) - len(running.tables[0])
        if missing > 0:
            self._free_passed_blocks(running, start)
            wanted = [1 if group.recurrent else missing for group in self.layout.groups]
            if sum(wanted) > len(self.blocks.free):
                return False
            new_blocks = [[NULL_BLOCK] * (missing - count) + self.blocks.take(count) for count in wanted]
            for table, blocks in zip(running.tables, new_blocks, strict=True):
                table += blocks
            self.runner.append_blocks(sequence.id, new_blocks)
        if start < sequence.prompt_length:
            self._publish(running, start // size, min((start + count) // size, len(running.contents)))
        return True

    def _free_passed_blocks(self, running, computed):
        for group, table in zip(self.layout.groups, running.tables, strict=True):
            passed = slice(self._first_needed(group, running.freed), self._first_needed(group, computed))
            self.blocks.release(table[passed])
            table[passed] = [NULL_BLOCK] * len(table[passed])
        running.freed = computed

    def _publish(self, running, first, end):
        for index, (group, table) in enumerate(zip(self.layout.groups, running.tables, strict=True)):
            for entry in range(first, end):
                self.blocks.publish(table[entry], (index, running.contents[entry]))
                if group.recurrent:
                    self._unwritten.add(table[entry])

    def _preempt(self, sequence):
        self._read()
        self._waiting.appendleft(self._running[sequence].request)
        self._retire(sequence)
        self.preemptions += 1

    def _retire(self, sequence):
        self.runner.remove(sequence.id)
        for table in self._running.pop(sequence).tables:
            self.blocks.release(table)
