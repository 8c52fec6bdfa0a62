"""Where does jgather, with default options, lose most to plain JAX? Seeded random programs look for it."""
