"""The public operators: arguments, shapes and the index policy, reduced to primitives."""
