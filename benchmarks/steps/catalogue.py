"""Every whole step, by suite and by name."""

from benchmarks.steps import data_parallel, edges, libraries, ports, programs
from benchmarks.steps.program import LibraryProgram, Program

SUITES: dict[str, dict[str, Program] | dict[str, LibraryProgram]] = {
    "steps": programs.PROGRAMS,
    "edge_steps": edges.PROGRAMS,
    "library_steps": libraries.PROGRAMS,
    "ported_steps": ports.PROGRAMS,
    "data_parallel": data_parallel.PROGRAMS,
}
PROGRAMS = {name: program for suite in SUITES.values() for name, program in suite.items()}
