"""Binary search of a commit graph for the first slow commit."""

from collections.abc import Callable, Mapping, Sequence


def first_slow(parents: Mapping[str, Sequence[str]], is_slow: Callable[[str], bool | None]) -> list[str]:
    """Return the commits that may be the first slow one: just one, unless is_slow answered None next to it.

    `parents` lists the commits after the good one, each after its parents. The last is known to be slow.
    """
    bits = {commit: 1 << index for index, commit in enumerate(parents)}
    ancestry = bits.copy()  # each commit with its ancestors, as a set of bits
    for commit in parents:
        for parent in parents[commit]:
            ancestry[commit] |= ancestry.get(parent, 0)

    *untried, last = parents
    suspects = ancestry[last]
    while untried := [commit for commit in untried if suspects & bits[commit]]:
        half = suspects.bit_count() / 2
        middle = min(untried, key=lambda commit: abs((suspects & ancestry[commit]).bit_count() - half))
        untried.remove(middle)
        if (slow := is_slow(middle)) is not None:
            suspects &= ancestry[middle] if slow else ~ancestry[middle]
    return [commit for commit in parents if suspects & bits[commit]]
