"""`python -m jgather`: a small training run that compares jgather with plain JAX."""
