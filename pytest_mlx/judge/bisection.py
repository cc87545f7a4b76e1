"""Binary search of a commit graph for the first slow commit."""

from collections.abc import Callable, Mapping, Sequence


def first_slow(parents: Mapping[str, Sequence[str]], is_slow: Callable[[str], bool | None]) -> list[str]:
    """Return the commits that may be the first slow one: just one, unless is_slow answered None next to it.

    `parents` lists the commits after the good one, each after its parents. The last is known to be slow.
    """
    commits = list(parents)
    ancestry: dict[str, int] = {}  # each commit with its ancestors, as a set of bits
    for index, commit in enumerate(commits):
        ancestry[commit] = 1 << index
        for parent in parents[commit]:
            ancestry[commit] |= ancestry.get(parent, 0)

    suspects, tried = ancestry[commits[-1]], {commits[-1]}
    while True:
        left = [commit for index, commit in enumerate(commits) if suspects >> index & 1]
        # What a test of each would rule out at worst.
        gains = {
            commit: min((suspects & ancestry[commit]).bit_count(), (suspects & ~ancestry[commit]).bit_count())
            for commit in left
            if commit not in tried
        }
        if not gains:
            return left
        commit = max(gains, key=gains.__getitem__)
        tried.add(commit)
        if (slow := is_slow(commit)) is not None:
            suspects &= ancestry[commit] if slow else ~ancestry[commit]
