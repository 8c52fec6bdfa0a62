"""The simulation of many cores: what it records, and how it schedules that."""

import numpy as np
import pytest

from benchmarks.cores import recording, suite
from jgather._backends.cpu import calling

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize(
    ("threads", "tasks", "expected"),
    [(1, [1, 2, 3], 6), (4, [1, 9, 1, 1], 9), (2, [1, 1, 1, 4, 2, 2], 6), (2, [1, 1, 1, 1, 1, 5], 7)],
)
def test_an_idle_thread_takes_tasks_from_the_back_of_a_share(threads, tasks, expected):
    assert recording.Phase(threads, np.array(tasks, float)).elapsed() == expected


def test_a_record_has_the_tasks_of_many_threads_and_leaves_the_result_alone(monkeypatch):
    simulation = next(suite.jobs(scale=0.2)["cores_segment_sum_20k"]("cpu"))
    row = suite.simulated_row(simulation, rounds=1)
    widest = [max(phase["threads"] for phase in row[threads]["calls"][0]) for threads in ("1", "16")]
    assert widest == [1, 16]
    assert "simulated" in suite.table([row])

    monkeypatch.setattr(calling, "usable_cores", lambda: 16)
    spelling, results = simulation.build(), []
    assert len(recording.record(lambda: results.append(spelling.run()), 16)) == 1
    np.testing.assert_array_equal(results[0], spelling.run())
    assert recording.record(lambda: None, 16) == []


def test_every_kernel_of_a_sparse_step_plans_for_all_the_threads():
    row = suite.simulated_row(next(suite.jobs(scale=0.5)["cores_sparse_sgd"]("cpu")), rounds=1)
    widest = [max(phase["threads"] for phase in call) for call in row["16"]["calls"]]
    assert len(widest) == 3
    assert min(widest) >= 8
