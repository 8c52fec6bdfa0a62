"""Records the files that the optimizer and layer tests read. Needs PyTorch.

Run `python -m tests.data.record_training`.
`training_0_1.msgpack` stands for checkpoints that users hold, so it is written only if it is missing.
"""

import json
from pathlib import Path

import flax.serialization
import numpy as np
import torch

from tests import checkpoint

HERE = Path(__file__).parent


def record_sparse_adam():
    rng = np.random.default_rng(0)
    start, ids = rng.normal(size=(8, 2)).round(2), rng.integers(0, 7, (6, 4))
    targets = rng.normal(size=(6, 4, 2)).round(2)
    table = torch.tensor(start, requires_grad=True)
    optimizer, tables = torch.optim.SparseAdam([table], lr=0.1, betas=(0.8, 0.95)), []
    for batch, target in zip(torch.tensor(ids), torch.tensor(targets), strict=True):
        optimizer.zero_grad()
        rows = torch.nn.functional.embedding(batch, table, padding_idx=0, sparse=True)
        ((rows - target) ** 2).sum().backward()
        optimizer.step()
        tables.append(table.detach().numpy().round(8).tolist())
    record = {"torch": torch.__version__, "start": start.tolist(), "ids": ids.tolist()}
    record |= {"targets": targets.tolist(), "tables": tables}
    (HERE / "sparse_adam.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    record_sparse_adam()
    if not checkpoint.PATH.exists():
        checkpoint.PATH.write_bytes(flax.serialization.to_bytes(checkpoint.train(checkpoint.start())))
