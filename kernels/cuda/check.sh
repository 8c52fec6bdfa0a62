#!/bin/sh
# Runs the whole test suite on a GPU, then wild indices under compute-sanitizer. Arguments go to pytest.
# Needs jgather installed with nvcc on the path, its test extra, and a CUDA build of JAX.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}

command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on the path" >&2; exit 1; }

# The GPU tests fail instead of skipping, and those that start a process leave it some memory.
JGATHER_REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false "$python" -m pytest "$@"

# With one allocation for each buffer, and not XLA's pool, the sanitizer can see a stray access.
# XLA probes the driver with calls that are meant to fail, so those are not reported.
for tool in memcheck racecheck synccheck; do
  JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool "$tool" \
    --report-api-errors no --error-exitcode 1 "$python" -m tests.gpu.wild_indices
done
