"""Which token of the bench each place of the target's batches holds."""

from itertools import pairwise

import numpy as np
import pytest

from msprobe.comparison.arrange.tokens.batches import Batch
from msprobe.comparison.arrange.tokens.matching import Fork, Leftover, match_tokens
from msprobe.comparison.arrange.tokens.sequences import Beginnings, find_sequences

FIRST, SECOND = [1, 11, 12, 13, 14, 15], [1, 21, 22, 23]
PADDED = [FIRST, [*SECOND, 0, 0]]


def batch(ids, positions=None, mask=None):
    ids = np.array(ids)
    is_real = np.ones(ids.shape, bool) if mask is None else np.array(mask, bool)
    return Batch(ids, is_real, None if positions is None else np.broadcast_to(positions, ids.shape))


def sequences(*ranks, may_generate=False, expected=None):
    """Each rank is a list of its batches."""
    ends = np.cumsum([0, *map(len, ranks)])
    orders = [tuple(range(start, end)) for start, end in pairwise(ends)]
    return find_sequences(orders, [each for rank in ranks for each in rank], may_generate, expected)


def matched(target, bench):
    """Return the bench's (sequence, place) for each of the target's tokens, in the order of its sequences."""
    match = match_tokens(target, bench)
    places = {token: (row, place) for row, own in enumerate(match.bench) for place, token in enumerate(own)}
    return match, [places[token] if token >= 0 else None for own in match.target for token in own]


def places(row, indices):
    return [(row, index) for index in indices]


@pytest.mark.parametrize("positions", [[*range(6), *range(4)], range(10), None])
def test_packed_sequences_are_found_whether_or_not_their_positions_start_again(positions):
    match, found = matched(sequences([batch([FIRST + SECOND], positions)]), sequences([batch(PADDED)]))

    assert found == places(0, range(6)) + places(1, range(4))
    assert match.leftovers == (None, None)


@pytest.mark.parametrize(
    "marks",
    [
        {"mask": [[1] * 6, [0, 0, 1, 1, 1, 1]]},
        {"positions": [range(6), [0, 0, 0, 1, 2, 3]]},
        {"positions": [range(6), [-1, -1, 0, 1, 2, 3]]},
        {},
    ],
)
def test_padding_on_the_left_is_left_out_however_it_is_marked(marks):
    match, found = matched(sequences([batch([FIRST, [0, 0, *SECOND]], **marks)]), sequences([batch(PADDED)]))

    assert list(filter(None, found)) == places(0, range(6)) + places(1, range(4))
    assert match.leftovers == (None, None)


@pytest.mark.parametrize("has_positions", [True, False])
def test_zigzag_shares_of_a_sequence_find_their_places(has_positions):
    ids, shares = np.arange(30, 42), ([0, 1, 2, 9, 10, 11], [3, 4, 5, 6, 7, 8])
    ranks = ([batch([ids[share]], share if has_positions else None)] for share in shares)

    _, found = matched(sequences(*ranks), sequences([batch([ids], range(12))]))

    assert found == places(0, shares[0] + shares[1])


def decoded(ids, prompt):
    return [batch([ids[:prompt]], range(prompt)), *(batch([[ids[at]]], at) for at in range(prompt, len(ids)))]


def test_a_generation_is_matched_up_to_its_fork():
    target = sequences(decoded([1, 11, 12, 13, 99, 98], 3), may_generate=True)

    match, found = matched(target, sequences(decoded(FIRST, 3), may_generate=True))

    assert found == [*places(0, range(4)), None, None]
    assert (match.forks, match.leftovers) == ([Fork(0, 2, (99, 14))], (None, None))


def test_another_token_in_a_prompt_is_other_data_and_no_fork():
    target = sequences(decoded([1, 99, 12, 13, 14, 15], 3), may_generate=True)

    match, _ = matched(target, sequences(decoded(FIRST, 3), may_generate=True))

    assert not match.forks and match.leftovers == (Leftover(3, 1), Leftover(3, 1))


def test_requests_that_are_served_in_turn_go_on_as_the_other_side_has_them():
    first, second = decoded(FIRST[:4], 2), decoded(SECOND, 2)
    turns = [each for both in zip(first, second, strict=True) for each in both]
    bench = sequences([batch([FIRST[:4], SECOND])])

    _, found = matched(sequences(turns, may_generate=True, expected=Beginnings(bench)), bench)

    assert found == places(0, range(4)) + places(1, range(4))


def test_a_first_token_that_only_one_side_has_is_no_padding():
    match, _ = matched(sequences([batch([FIRST[1:]])]), sequences([batch([FIRST])]))

    assert match.leftovers == (None, Leftover(1, 1, precede_others=True))


def test_ranks_that_all_read_one_part_of_the_batch_leave_the_rest_over():
    match, _ = matched(sequences([batch([FIRST])], [batch([FIRST])]), sequences([batch(PADDED)]))

    assert match.leftovers == (None, Leftover(6, 1))
