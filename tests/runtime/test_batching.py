from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_mlx.runtime.batching import Piece, PrefillLimits, decode_groups, prefill_passes
from vllm_mlx.runtime.embedding import encoder_limits
from vllm_mlx.runtime.model import SCORE_COPIES
from vllm_mlx.runtime.prefill import RESERVED_SCORE_BYTES
from vllm_mlx.runtime.sequence import Sequence


def piece(name, blocks, start, end, scored=False):
    return Piece(Sequence(name, [0] * end, end, [blocks]), start, end, scored)


def within(context):
    return lambda rows, length: rows * length <= context


def passes(pieces, tokens=100, padding=100, context=1000):
    planned = prefill_passes(pieces, 4, PrefillLimits(tokens, padding, within(context)))
    return ["".join(row.sequence.id for row in rows) for rows in planned]


def groups(lengths, padding, context=10**6):
    rows = [Sequence("", [0] * length, length, []) for length in lengths]
    return [[row.length for row in group] for group in decode_groups(rows, padding, within(context))]


def test_fresh_prompts_share_a_pass_within_its_limits():
    pieces = [piece("a", [1], 0, 3), piece("b", [2, 3], 0, 8), piece("c", [4, 5], 0, 7)]
    assert passes(pieces) == ["bca"]
    assert passes(pieces, padding=1) == passes(pieces, tokens=16) == passes(pieces, context=16) == ["bc", "a"]


def test_an_encoders_step_is_one_pass_until_its_attention_scores_would_not_fit():
    def row_counts(length):
        pieces = [piece(str(row), [], 0, length) for row in range(8192 // length)]
        return [len(rows) for rows in prefill_passes(pieces, 1, encoder_limits(heads=12, dtype_bytes=4))]

    assert row_counts(64) == [128]
    assert sum(row_counts(512)) == 16
    assert max(row_counts(512)) * 512**2 * 12 * 4 * SCORE_COPIES <= RESERVED_SCORE_BYTES


def test_a_piece_runs_after_the_one_whose_blocks_it_reads():
    writer, reader = piece("a", [1, 2, 3], 4, 12), piece("b", [2, 4], 4, 8)
    assert passes([writer, reader]) == ["a", "b"]
    assert passes([writer, piece("b", [1, 4], 4, 8)]) == ["ab"]


def test_a_scored_piece_runs_alone():
    assert passes([piece("a", [1], 0, 4), piece("b", [2], 0, 4, scored=True)]) == ["b", "a"]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 63)), min_size=1, max_size=32))
def test_cut_rows_run_each_token_once_in_order_in_few_passes(spans):
    pieces = [piece(str(row), [], start, start + size) for row, (start, size) in enumerate(spans)]
    planned = list(prefill_passes(pieces, 4, PrefillLimits(10**6, 0, within(10**6), cut=True)))
    assert len(planned) <= 6
    assert all(len({row.size for row in rows}) == 1 for rows in planned)
    for whole in pieces:
        parts = [row for rows in planned for row in rows if row.sequence is whole.sequence]
        assert [token for row in parts for token in range(row.start, row.end)] == [
            *range(whole.start, whole.end)
        ]


def test_one_long_row_does_not_widen_the_others():
    assert groups([10, 1000, 12, 11], padding=500) == [[1000], [12, 11, 10]]
    assert groups([10, 1000, 12, 11], padding=5000) == [[1000, 12, 11, 10]]


def test_decode_groups_stay_within_the_context():
    assert groups([10] * 5, padding=0, context=25) == [[10, 10], [10, 10], [10]]
