"""What a value is, element by element: a sum of products of lookups and factors, each under masks.

A product is absent where one of its masks fails, whatever its parts hold there. So `where(m, x, 0) * w` is
`x * w` under `m`, plus `0 * w` under `not m`. The second is kept, because it is NaN where `w` is not finite.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from jgather._fuse.analysis.axes import Axes, Dims, flat, name, without
from jgather._jaxpr.access import Access
from jgather._jaxpr.walking import Atom


@dataclass(frozen=True, eq=False)
class Factor:
    """A value of the program, as it is stored."""

    atom: Atom
    dims: Dims
    divides: bool = False

    @property
    def axes(self) -> Axes:
        return flat(self.dims)


@dataclass(frozen=True, eq=False)
class Place:
    """Where in a table a gather reads, or a scatter writes."""

    access: Access
    indices: Atom
    index_dims: Dims
    table_dims: Dims

    @classmethod
    def of(cls, access: Access, indices: Atom, values_dims: Dims) -> "Place":
        table_dims = list(name(access.shape))
        for table_axis, values_axis in access.shared:
            table_dims[table_axis] = values_dims[values_axis]
        return cls(access, indices, tuple(values_dims[axis] for axis in access.lookups), tuple(table_dims))

    @property
    def axes(self) -> Axes:
        """Those along which the indices vary."""
        return flat(self.index_dims)

    @property
    def table_axes(self) -> Axes:
        return flat(self.table_dims)

    @property
    def indexed(self) -> Axes:
        """The table's axes that the indices run along. No other array has them."""
        return flat(self.table_dims[axis] for axis in self.access.indexed)

    @property
    def shared(self) -> Axes:
        return without(self.table_axes, self.indexed)

    @property
    def before(self) -> Axes:
        """The table's axes in front of the first indexed one."""
        return flat(self.table_dims[: min(self.access.indexed, default=0)])

    def leading(self, row: Axes) -> Axes:
        """The table's axes other than `row`, in their order, but with the indexed ones side by side."""
        return without((*self.before, *self.indexed, *without(self.shared, self.before)), row)


@dataclass(frozen=True, eq=False)
class Lookup:
    table: Atom  # Before any cast.
    place: Place
    rows: Factor  # The gather's own result, for when it has to be stored after all.


@dataclass(frozen=True, eq=False)
class Mask:
    test: Factor | Place  # A boolean array, or whether an index names a row.
    wanted: bool


@dataclass(frozen=True, eq=False)
class Product:
    constant: float = 1.0
    factors: tuple[Factor, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    masks: tuple[Mask, ...] = ()
    sums: int = 0  # How many sums were multiplied out to make it.

    def __mul__(self, other: "Product") -> "Product":
        return Product(
            self.constant * other.constant,
            self.factors + other.factors,
            self.lookups + other.lookups,
            self.masks + other.masks,
            self.sums + other.sums,
        )

    @property
    def is_zero(self) -> bool:
        return self.constant == 0 and not self.factors and not self.lookups

    @property
    def mask_axes(self) -> Axes:
        return tuple(axis for mask in self.masks for axis in mask.test.axes)

    @property
    def axes(self) -> Axes:
        """Those of its factors and masks, with repeats."""
        return (*self.mask_axes, *(axis for factor in self.factors for axis in factor.axes))

    def atoms(self) -> Iterator[Atom]:
        """The values of the program that it is made from."""
        yield from (factor.atom for factor in self.factors)
        for lookup in self.lookups:
            yield from (lookup.table, lookup.place.indices)
        for mask in self.masks:
            yield mask.test.atom if isinstance(mask.test, Factor) else mask.test.indices


Term = tuple[Product, ...]


def times(first: Term, second: Term) -> Term:
    return tuple(a * b for a in first for b in second)


def has_lookup(term: Term) -> bool:
    return any(product.lookups for product in term)
