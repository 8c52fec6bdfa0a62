"""How a fused function is called: its arguments, the state that it reads and changes, and the caches."""

from jgather._fuse.calling.wrapper import check_callable, fuse, program_of

__all__ = ["check_callable", "fuse", "program_of"]
