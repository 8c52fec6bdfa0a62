"""Runs an edge region as loops over the edges, so that what lies between lookups and sums is not stored."""

from jgather._fuse.rules.loops.edge_programs import edge_programs
from jgather._fuse.rules.loops.tiles import tiles, tiles_for_a_bound

__all__ = ["edge_programs", "tiles", "tiles_for_a_bound"]
