"""Records tables as PyTorch and the `gguf` package pack and unpack them.

Run `python -m tests.data.record_foreign_tables`.
"""

from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("foreign_tables.npz")

if __name__ == "__main__":
    import gguf
    import torch

    rng = np.random.default_rng(0)
    # The scales of the smallest rows are subnormal in float16.
    data = (rng.normal(size=(6, 64)) * 10.0 ** np.arange(-5, 7, 2).clip(max=3)[:, None]).astype(np.float32)
    data[4], data[5, :32] = 0.75, 0
    record, operators = {}, torch.ops.quantized
    for name, prefix, width in (("torch8", "byte", 37), ("torch4", "4bit", 38)):
        packed = getattr(operators, f"embedding_bag_{prefix}_prepack")(torch.tensor(data[:, :width]))
        values = getattr(operators, f"embedding_bag_{prefix}_unpack")(packed)
        record |= {name: packed.numpy(), f"{name}_values": values.numpy()}
    for name in ("Q8_0", "Q4_0"):
        kind = gguf.GGMLQuantizationType[name]
        blocks = gguf.quantize(data, kind)
        record |= {name: blocks, f"{name}_values": gguf.dequantize(blocks, kind)}
    np.savez_compressed(PATH, **record)
