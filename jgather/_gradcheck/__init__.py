"""The parts of `jgather.testing.check_grads`."""
