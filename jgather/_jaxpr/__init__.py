"""Walking jaxprs, and reading what their values are, for `fuse` and `sparse.grad`."""
