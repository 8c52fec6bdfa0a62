"""Compiles an edge loop to instructions, which one CPU kernel runs. docs/edge-programs.md describes both."""

from jgather._backends.cpu.programs.program import Program, compile_loop, run
from jgather._backends.cpu.programs.translating import why_unsupported

__all__ = ["Program", "compile_loop", "run", "why_unsupported"]
