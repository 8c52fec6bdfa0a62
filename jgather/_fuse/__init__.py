"""`fuse` and `explain`. docs/architecture.md says how the parts fit."""

from jgather._fuse import lowering, transforms  # noqa: F401  (These register the rules.)
from jgather._fuse.calling import fuse
from jgather._fuse.report import explain

__all__ = ["explain", "fuse"]
