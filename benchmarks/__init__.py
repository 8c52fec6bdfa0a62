"""Times jgather beside plain JAX and PyTorch. Run `python -m benchmarks --help` from the checkout."""
