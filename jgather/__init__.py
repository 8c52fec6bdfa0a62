"""Differentiable gather and scatter operators for JAX."""
