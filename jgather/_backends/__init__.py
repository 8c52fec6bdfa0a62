"""The ways to run the primitives: plain XLA, CPU kernels and CUDA kernels."""
