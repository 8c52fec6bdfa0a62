"""The programs. Plain JAX is written as its users write it, and the others as fast as we could."""

from benchmarks.steps.programs import dlrm, gat, gcn, hash_grid, moe, particles, schnet, warp, word2vec

PROGRAMS = {
    module.__name__.rpartition(".")[2]: module.PROGRAM
    for module in (gcn, gat, dlrm, word2vec, hash_grid, warp, particles, schnet, moe)
}
