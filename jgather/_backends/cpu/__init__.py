"""The CPU kernels of `kernels/cpu`, with a module for each family."""
