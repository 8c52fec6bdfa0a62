"""Each spelling of each operand gives one result, whichever programs earlier calls have cached."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jgather
from jgather import dialects

pytestmark = pytest.mark.any_jax


class Foreign:
    """Another library's array."""

    def __init__(self, values):
        self.values, self.dtype = values, values.dtype

    def __array__(self, dtype=None, copy=None):
        return self.values


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


SPELLINGS = {
    "other byte order": swapped,
    "other byte order, 64 bits": lambda x: swapped(x.astype(f"{x.dtype.kind}8")),
    "list of arrays in the other byte order": lambda x: [swapped(x)[n, ...] for n in range(len(x))],
    "foreign, in the other byte order": lambda x: Foreign(swapped(x)),
    "backwards in memory": lambda x: np.flip(np.flip(x).copy()),
    "by column, with gaps": lambda x: np.stack([x.T, x.T], -1)[..., 0].T,
    "unaligned and read-only": unaligned,
    "subclass": lambda x: x.view(np.recarray),
    "list": np.ndarray.tolist,
    "device": jnp.asarray,
}
# With their bytes swapped, these ids are still in range.
IDS, OTHER_IDS, OFFSETS = np.int16([1, 256]), np.int16([256, 0]), np.int32([0, 1])
TABLE, VALUES = np.arange(514, dtype="float32").reshape(257, 2), np.float32([[0.5, 1], [2.25, 0]])
CALLS = {
    "gather": (lambda x, i, f: jgather.gather(x, i, padding_index=256, fill_value=f), TABLE, IDS, VALUES),
    "gather_elements": (jgather.gather_elements, TABLE, IDS[None]),
    "gather_nd": (jgather.gather_nd, TABLE, IDS[:, None]),
    "scatter": (jgather.scatter, TABLE, IDS, VALUES),
    "offsets": (
        lambda x, i, o, w: jgather.gather_reduce(x, i, offsets=o, weights=w),
        TABLE,
        IDS,
        OFFSETS,
        VALUES,
    ),
    "segment_ids": (lambda s: jgather.gather_reduce(TABLE, IDS, segment_ids=s, num_segments=257), OTHER_IDS),
    "gather_dot": (jgather.gather_dot, TABLE, IDS, TABLE, OTHER_IDS),
    "segment_sum": (lambda x, i: jgather.segment_sum(x, i, 257), VALUES, IDS),
    "deposit": (jgather.deposit, TABLE, VALUES[:, :1], VALUES),
    "quantized": (lambda x, i: jgather.gather(jgather.quantized.quantize(x), i), TABLE, IDS),
    "count_out_of_range": (lambda i: jgather.count_out_of_range(i, 2), IDS[:1]),
    "rows": (lambda i, x: jgather.sparse.Rows(i, x, TABLE.shape).to_dense(), IDS, VALUES),
    "torch": (dialects.torch.embedding_bag, IDS, TABLE, OFFSETS),
    "numpy": (dialects.numpy.take, TABLE, IDS),
    "onnx": (dialects.onnx.scatter_nd, TABLE, IDS[:, None], VALUES),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_spelling_of_every_operand(name):
    function, *operands = CALLS[name]
    expected = function(*operands)
    for place, operand in enumerate(operands):
        for spelling, spell in SPELLINGS.items():
            result = function(*operands[:place], spell(operand), *operands[place + 1 :])
            assert_array_equal(result, expected, strict=True, err_msg=f"operand {place}: {spelling}")


def test_masked_ids_are_refused_since_the_mask_would_be_lost():
    with pytest.raises(TypeError, match="masked array"):
        jgather.gather(TABLE, np.ma.array(IDS, mask=[False, True]))
