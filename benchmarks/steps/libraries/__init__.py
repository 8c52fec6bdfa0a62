"""Steps that call other libraries, unedited. Each library is imported only by the steps that use it."""

from functools import partial

from benchmarks.steps.libraries import graphs, images, matrices, models, physics
from benchmarks.steps.program import LibraryProgram

PROGRAMS = {
    "jraph_gcn": LibraryProgram(graphs.convolution, "jraph"),
    "jraph_gat": LibraryProgram(graphs.attention, "jraph"),
    "jraph_graphnet": LibraryProgram(graphs.graph_network, "jraph"),
    "jaxmd_dense": LibraryProgram(partial(physics.liquid, "Dense"), "jax_md"),
    "jaxmd_sparse": LibraryProgram(partial(physics.liquid, "Sparse"), "jax_md"),
    "e3nn_conv": LibraryProgram(physics.equivariant_convolution, "e3nn_jax"),
    "bcoo_matmat": LibraryProgram(partial(matrices.product, "BCOO"), "scipy"),
    "bcsr_matmat": LibraryProgram(partial(matrices.product, "BCSR"), "scipy"),
    "bcoo_cg": LibraryProgram(matrices.conjugate_gradients, "scipy"),
    "numpyro_hierarchical": LibraryProgram(models.hierarchical_regression, "numpyro"),
    "dmpix_rotate": LibraryProgram(images.rotation, "dm_pix"),
    # The angles' gradient jumps where a point crosses into the next pixel. JAX's is 1% from float64's.
    "dmpix_rotate_grad": LibraryProgram(images.rotation_gradient, "dm_pix", tolerance=0.03),
    "jaxpm_forces": LibraryProgram(physics.particle_mesh, "jaxpm"),
    "nnx_lm": LibraryProgram(models.language_model, "flax"),
    "keras_bag": LibraryProgram(models.text_classifier, "keras"),
    "diffrax_graph_ode": LibraryProgram(graphs.diffusion, "diffrax"),
}
