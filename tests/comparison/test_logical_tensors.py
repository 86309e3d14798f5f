"""A logical tensor gives the elements of the whole, from pieces in files, and is never whole in memory."""

import tracemalloc

import numpy as np
import pytest

from msprobe.comparison.arrange.shards.lazy_pieces import LogicalTensor, StoredPiece


def piece(folder, values, rows, lead=(0,), column=0, factor=1.0, flat=None):
    name = f"{len(list(folder.iterdir()))}.npy"
    np.save(folder / name, values)
    source = str(folder), name, "float32", values.shape, None
    return StoredPiece("target", source, lead, np.asarray(rows).reshape(-1), column, factor, flat)


def elements(pieces, rows, width, is_sum=False, column_order=None):
    tensor = LogicalTensor(pieces, np.asarray(rows), (len(rows), width), 1, is_sum, column_order)()
    return np.concatenate([block.copy() for block in tensor.blocks(97)]).reshape(len(rows), width)


@pytest.mark.parametrize("seed", range(20))
def test_pieces_of_any_tokens_and_features_give_the_whole(tmp_path, seed):
    random = np.random.default_rng(seed)
    sequences, length, width = random.integers(2, 7, 3)
    whole = random.standard_normal((sequences * length, width), np.float32)
    tokens, cut = random.permutation(len(whole)).reshape(sequences, length), random.integers(1, width)
    pieces = []
    for first, end in ((0, cut), (cut, width)):
        for share in np.array_split(tokens, 2, 1):
            share = share.T if random.integers(2) else share
            pieces.append(piece(tmp_path, whole[share][..., first:end], share, (0, 1), first))
    kept = np.flatnonzero(random.random(len(whole)) < 0.7).tolist() or [0]

    assert np.array_equal(elements(pieces, kept, width), whole[kept])


def test_partial_sums_are_added_with_their_factor(tmp_path):
    terms = np.arange(24, dtype=np.float32).reshape(2, 4, 3)

    found = elements([piece(tmp_path, term, range(4), factor=0.5) for term in terms], range(4), 3, is_sum=True)

    assert np.array_equal(found, terms.mean(0))


def test_ranges_of_a_flattened_matrix_may_end_inside_a_row(tmp_path):
    whole = np.arange(20, dtype=np.float32)
    pieces = [piece(tmp_path, whole[:7], [0, 1], flat=(0, 5)), piece(tmp_path, whole[7:], [1, 2, 3], flat=(2, 5))]

    assert np.array_equal(elements(pieces, range(4), 5), whole.reshape(4, 5))


def test_a_fused_projections_columns_come_in_the_order_of_its_parts(tmp_path):
    stored = np.array([[0, 2, 1, 3]], np.float32)

    found = elements([piece(tmp_path, stored, [0])], [0], 4, column_order=np.array([0, 2, 1, 3]))

    assert found.tolist() == [[0, 1, 2, 3]]


def test_a_large_tensor_is_read_a_part_at_a_time(tmp_path):
    rows, width, shares = 8192, 1024, 4
    values = np.ones((rows // 2, 2, width), np.float32)  # with the sequence first, so that each slab is strided
    tokens = np.arange(rows).reshape(2, -1).T
    first = piece(tmp_path, values, tokens, (0, 1))
    pieces = [first._replace(column=share * width) for share in range(shares)]
    tensor = LogicalTensor(pieces, np.arange(rows), (rows, shares * width), 1, False, None)()

    tracemalloc.start()
    total = sum(float(block.sum()) for block in tensor.blocks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert total == tensor.count and peak < 4 * tensor.count / 6
