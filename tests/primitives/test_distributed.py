"""A dense and a sparse training step across two processes on this machine. Each worker runs this file."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jgather

RNG = np.random.default_rng(0)
TABLE, IDS = RNG.normal(size=(16, 3)).astype("float32"), RNG.integers(0, 16, 8, np.int32)


def loss(table, ids):
    return (jgather.gather(table, ids) ** 2).sum() / 2


def step(gradient, table, ids):
    optimizer = jgather.optim.adagrad(0.1)
    updates, _ = optimizer.update(gradient(table, ids), optimizer.init(table))
    return jgather.optim.apply_updates(table, updates)


def work(port, number, output):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    by_row = NamedSharding(mesh, P("x"))
    table, ids = (jax.make_array_from_callback(x.shape, by_row, x.__getitem__) for x in (TABLE, IDS))
    assert not table.is_fully_addressable
    with jax.set_mesh(mesh):
        gradients = jax.grad(loss), jgather.sparse.grad(loss, sparse=True)
        results = [jax.jit(step, static_argnums=0)(gradient, table, ids) for gradient in gradients]
    np.save(output, multihost_utils.process_allgather(results, tiled=True))


def test_a_step_across_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    outputs = [tmp_path / f"{number}.npy" for number in range(2)]
    commands = [[sys.executable, __file__, str(port), str(n), output] for n, output in enumerate(outputs)]
    # gRPC would send even loopback traffic to a proxy.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    g = TABLE * np.bincount(IDS, minlength=16)[:, None]
    expected = TABLE - 0.1 * g / np.sqrt(0.1 + g**2 + 1e-7)
    for output in outputs:
        assert_allclose(np.load(output), [expected, expected], rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    work(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
