#!/bin/sh
# Runs the whole test suite on a GPU, then wild indices under compute-sanitizer if it is on the path.
# Arguments go to pytest. Needs jgather installed with nvcc on the path, its test extra, and a CUDA build of JAX.
set -u
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}
status=0

# The GPU tests fail instead of skipping, and those that start a process leave it some memory.
JGATHER_REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false "$python" -m pytest "$@" || status=1
"$python" -m tests.gpu.validate memcheck racecheck synccheck --output build/gpu-sanitizers.json || status=1
exit $status
