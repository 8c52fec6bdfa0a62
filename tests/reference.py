"""The operators as Python loops in float64, sharing no code with jgather, and random cases to try."""

import math
from dataclasses import dataclass, field

import numpy as np

import jgather

BAD, PADDING = -1, -2
KINDS = ("axis", "elements", "nd")


@dataclass
class Case:
    kind: str
    data_shape: tuple
    indices: np.ndarray
    axis: int = 0
    batch_dims: int = 0
    policy: dict = field(default_factory=dict)

    @property
    def options(self):
        axis, batch = {"axis": self.axis}, {"batch_dims": self.batch_dims}
        return {"axis": axis | batch, "elements": axis, "nd": batch}[self.kind] | self.policy

    def gather(self, data, indices=None, **options):
        operator = {"axis": jgather.gather, "elements": jgather.gather_elements, "nd": jgather.gather_nd}
        return operator[self.kind](
            data, self.indices if indices is None else indices, **self.options | options
        )

    def scatter(self, data, updates, indices=None, **options):
        operator = {"axis": jgather.scatter, "elements": jgather.scatter_elements, "nd": jgather.scatter_nd}
        indices = self.indices if indices is None else indices
        return operator[self.kind](data, indices, updates, **self.options | options)

    @property
    def result_shape(self):
        data, indices, axis = self.data_shape, self.indices.shape, self.axis % max(len(self.data_shape), 1)
        if self.kind == "axis":
            return data[:axis] + indices[self.batch_dims :] + data[axis + 1 :]
        return indices if self.kind == "elements" else indices[:-1] + data[self.batch_dims + indices[-1] :]

    def sources(self):
        """For each element of the result, the flat position that it reads, or BAD, or PADDING."""
        sources = np.empty(self.result_shape, int)
        for position in np.ndindex(sources.shape):
            before, index, after = self._split(position)
            sizes = self.data_shape[len(before) :]
            places = [_place(int(i), size, **self.policy) for i, size in zip(index, sizes, strict=False)]
            if PADDING in places or BAD in places:
                sources[position] = PADDING if PADDING in places else BAD
            else:
                sources[position] = np.ravel_multi_index((*before, *places, *after), self.data_shape)
        return sources

    def _split(self, position):
        axis, batch = self.axis % max(len(self.data_shape), 1), self.batch_dims
        if self.kind == "elements":
            return position[:axis], [self.indices[position]], position[axis + 1 :]
        if self.kind == "nd":
            end = self.indices.ndim - 1
            return position[:batch], self.indices[position[:end]], position[end:]
        end = axis + self.indices.ndim - batch
        return position[:axis], [self.indices[position[:batch] + position[axis:end]]], position[end:]


def _place(index, size, mode=None, padding_index=None, wrap_negative=True):
    if index == padding_index:
        return PADDING
    if mode == "wrap":
        return index % size
    if index < 0 and wrap_negative:
        index += size
    if mode == "clip":
        return min(max(index, 0), size - 1)
    return index if 0 <= index < size else BAD


def gather(case, data, fill=0, bad=None):
    sources, flat = case.sources(), np.ravel(data)
    result = np.broadcast_to(fill, sources.shape).astype(flat.dtype)
    for position in np.ndindex(sources.shape):
        if sources[position] >= 0:
            result[position] = flat[sources[position]]
        elif sources[position] == BAD and bad is not None:
            result[position] = bad
    return result


def _groups(case, include_self):
    """For each place that is updated, who takes part: numbers into data and updates laid end to end."""
    groups, offset = {}, math.prod(case.data_shape)
    for number, place in enumerate(case.sources().ravel()):
        if place >= 0:
            groups.setdefault(place, [place] if include_self else []).append(offset + number)
    return groups


def _end_to_end(data, updates):
    return np.concatenate([np.ravel(data), np.ravel(updates)]).astype(np.float64)


def scatter(case, data, updates, reduce="sum", include_self=True):
    combine = {"set": lambda x: x[-1]}.get(reduce) or getattr(np, reduce)
    numbers, result = _end_to_end(data, updates), np.ravel(data).astype(np.float64)
    for place, members in _groups(case, include_self).items():
        result[place] = combine(numbers[members])
    return result.reshape(case.data_shape)


def scatter_gradients(case, data, updates, cotangent, reduce="sum", include_self=True):
    numbers, cotangent = _end_to_end(data, updates), np.ravel(cotangent)
    gradients = _end_to_end(cotangent, np.zeros_like(updates))
    for place, members in _groups(case, include_self).items():
        gradients[place] = 0
        gradients[members] = cotangent[place] * _partial_derivatives(numbers[members], reduce)
    size = math.prod(case.data_shape)
    return gradients[:size].reshape(case.data_shape), gradients[size:].reshape(case.result_shape)


def _partial_derivatives(x, reduce):
    if reduce in ("max", "min"):
        ties = x == getattr(np, reduce)(x)
        return ties / ties.sum()
    if reduce == "prod":
        return np.array([np.delete(x, k).prod() for k in range(len(x))])
    return {"sum": np.ones(len(x)), "mean": np.ones(len(x)) / len(x), "set": np.eye(len(x))[-1]}[reduce]


def whole_numbers(rng, shape, dtype=np.float32):
    """Small enough that sums are exact and ties and zeros are common."""
    return rng.integers(-2, 4, shape).astype(dtype)


def random_case(rng, kind, empty_axes=True):
    """Any rank, axis and batch_dims, with bad, negative and padding indices under a mode that allows them."""

    def lengths(count):
        odds = [0.04, 0.21, 0.25, 0.25, 0.25] if empty_axes else [0, 0.1, 0.3, 0.3, 0.3]
        return tuple(int(n) for n in rng.choice([0, 1, 2, 3, 5], count, p=odds))

    data_shape = lengths(rng.integers(1, 5))
    axis = int(rng.integers(len(data_shape)))
    batch_dims, sizes = int(rng.integers(axis + 1)), data_shape[axis : axis + 1]
    shape = data_shape[:batch_dims] + lengths(rng.integers(3))
    if kind == "elements":
        shape = [int(rng.integers(min(n, 1), n + 1)) if rng.random() < 0.3 else n for n in data_shape]
        shape[axis] = lengths(1)[0]
    elif kind == "nd":
        depth = int(rng.integers(len(data_shape) - batch_dims + 1))
        shape, sizes = (*shape, depth), data_shape[batch_dims : batch_dims + depth]
    reach = np.array(sizes, int) if kind == "nd" else sizes[0]
    policy = {
        "mode": "fill" if 0 in sizes else str(rng.choice(["fill", "clip", "wrap"])),
        "padding_index": [None, None, -1, 0][rng.integers(4)],
        "wrap_negative": bool(rng.random() < 0.7),
    }
    indices = np.asarray(rng.integers(-reach - 1, reach + 1, shape), np.int32)
    return Case(kind, data_shape, indices, axis - len(data_shape) * int(rng.integers(2)), batch_dims, policy)
