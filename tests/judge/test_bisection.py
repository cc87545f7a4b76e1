import math
import random

from pytest_mlx.judge.bisection import first_slow


def line(length):
    return {str(n): [str(n - 1)] for n in range(1, length + 1)}


def test_a_line_takes_a_logarithmic_number_of_measurements():
    for culprit in range(1, 101):
        asked = []
        found = first_slow(line(100), lambda commit: asked.append(commit) or int(commit) >= culprit)  # noqa: B023
        assert found == [str(culprit)]
        assert len(asked) <= math.ceil(math.log2(100))


def test_commits_that_cannot_tell_widen_the_answer_only_next_to_the_culprit():
    answers = {"2": None, "5": None, "6": None, "9": None}
    assert first_slow(line(10), lambda commit: answers.get(commit, int(commit) >= 6)) == ["5", "6", "7"]
    assert first_slow(line(10), lambda commit: answers.get(commit, int(commit) >= 4)) == ["4"]


def test_the_culprit_is_among_the_answers_in_any_graph():
    rng = random.Random(0)
    for _ in range(300):
        size = rng.randint(1, 25)
        parents = {
            str(n): [str(rng.randrange(n)) for _ in range(rng.choice([1, 1, 2]))] for n in range(1, size)
        }
        parents["last"] = [one for one in parents if all(one not in others for others in parents.values())]
        slow = {culprit := rng.choice(list(parents))}
        for commit in parents:
            if slow & set(parents[commit]):
                slow.add(commit)
        assert first_slow(parents, slow.__contains__) == [culprit]
        answers = {commit: None if rng.random() < 0.3 else commit in slow for commit in parents}
        assert culprit in first_slow(parents, answers.get)
