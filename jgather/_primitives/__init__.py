"""The families of JAX primitives: types, derivatives, `vmap` and meshes."""
