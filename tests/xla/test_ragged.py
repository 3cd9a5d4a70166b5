"""The dense forms against arithmetic in numpy."""

import numpy as np
import pytest

from hlotool.hlo import HloError
from hlotool.xla.execute import Executable
from hlotool.xla.portable import portable
from tests.fixtures.texts import module_of

ROWS = np.arange(21, dtype="f4").reshape(7, 3)
SIZES = np.array([2, 0, 4], "i4")  # and the last row is in no group
GROUPS = [slice(0, 2), slice(2, 2), slice(2, 6)]


def run(root, *arguments):
    """Each argument has a leading axis over the devices."""
    parameters = "".join(
        f"p{n} = {'f32' if x.dtype.kind == 'f' else 's32'}{list(x.shape[1:])} parameter({n})\n"
        for n, x in enumerate(arguments)
    )
    return Executable(portable(module_of(f"{parameters}ROOT r = {root}", devices=len(arguments[0]))))(
        arguments
    )[0]


def test_each_group_of_rows_meets_its_own_weights():
    weights = np.arange(18, dtype="f4").reshape(3, 2, 3)
    wanted = np.zeros((7, 2), "f4")
    for rows, matrix in zip(GROUPS, weights, strict=True):
        wanted[rows] = ROWS[rows] @ matrix.T
    root = """f32[7,2] ragged-dot(p0, p1, p2), lhs_contracting_dims={1}, rhs_contracting_dims={2},
        lhs_ragged_dims={0}, rhs_group_dims={0}"""
    np.testing.assert_array_equal(run(root, ROWS[None], weights[None], SIZES[None])[0], wanted)


def test_a_gradient_sums_each_group_by_itself():
    other = np.arange(14, dtype="f4").reshape(2, 7)
    root = """f32[3,3,2] ragged-dot(p0, p1, p2), lhs_contracting_dims={0}, rhs_contracting_dims={1},
        lhs_ragged_dims={0}"""
    wanted = [ROWS[rows].T @ other.T[rows] for rows in GROUPS]
    np.testing.assert_array_equal(run(root, ROWS[None], other[None], SIZES[None])[0], wanted)


def test_a_batch_is_refused():
    root = """f32[1,7,3] ragged-dot(p0, p1, p2), lhs_batch_dims={0}, rhs_batch_dims={1},
        lhs_contracting_dims={2}, rhs_contracting_dims={2}, lhs_ragged_dims={1}, rhs_group_dims={0}"""
    with pytest.raises(HloError, match="batch dimensions"):
        run(root, ROWS[None, None], np.ones((1, 3, 1, 3, 3), "f4"), SIZES[None, None])


@pytest.mark.parametrize(("groups", "slices"), [([[0, 1, 2, 3]], 1), ([[2, 0], [1, 3]], 2)])
def test_rows_land_where_their_sender_says(groups, slices):
    random = np.random.default_rng(0)
    data, buffers = (random.random((4, rows, 2), "f4") for rows in (6, 9))
    starts, sizes = random.integers(0, 5, (4, 4), "i4"), random.integers(0, 3, (4, 4), "i4")
    places, wanted = np.zeros((4, 4), "i4"), buffers.copy()
    for group in groups:
        for position, sender in enumerate(group):
            for entry, (start, size) in enumerate(zip(starts[sender], sizes[sender], strict=True)):
                places[sender, entry] = place = 2 * (position * slices + entry % slices)
                wanted[group[entry // slices], place : place + size] = data[sender, start : start + size]
    listed = str(groups).replace("[", "{").replace("]", "}")
    root = f"f32[9,2] ragged-all-to-all(p0, p1, p2, p3, p4, p3), channel_id=1, replica_groups={listed}"
    np.testing.assert_array_equal(run(root, data, buffers, starts, sizes, places), wanted)
