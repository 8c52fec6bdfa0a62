"""Runs an edge region as loops over the edges, so that what lies between lookups and sums is not stored."""

from jgather._fuse.rules.loops.rules import edge_programs, tiles

__all__ = ["edge_programs", "tiles"]
