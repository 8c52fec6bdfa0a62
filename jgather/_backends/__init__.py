"""The ways to run the linear pair: plain XLA, CPU kernels and CUDA kernels."""
