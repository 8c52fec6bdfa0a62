"""Runs every CUDA method on wild indices, for compute-sanitizer to watch: python -m tests.gpu.wild_indices"""

import numpy as np

from tests.gpu.sums import METHODS, assert_exact, random_problem, whole_inputs


def main():
    rng = np.random.default_rng(1)
    for method in METHODS:
        for _ in range(40):
            problem = random_problem(rng, method)
            assert_exact(problem, method, whole_inputs(rng, problem))
        print(f"{method}: agrees with NumPy")


if __name__ == "__main__":
    main()
