"""Steps that do more on each edge than multiply. Each is timed as it stands, and under `fuse`."""

from benchmarks.steps.edges import edge_conv, elements, gatv2, mesh, mpnn, pairs, triples

PROGRAMS = {
    module.__name__.rpartition(".")[2]: module.PROGRAM
    for module in (mpnn, edge_conv, gatv2, mesh, pairs, elements, triples)
}
