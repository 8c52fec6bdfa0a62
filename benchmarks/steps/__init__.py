"""How fast is a user's whole step? Nine programs, each in plain JAX, in jgather and in PyTorch."""
