"""Records `grid_sample.npz`: what PyTorch and ONNX Runtime give for points that are easy to get wrong.

The file in the repository is from PyTorch 2.13.0 and ONNX Runtime 1.32.0.
"""

import itertools
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("grid_sample.npz")
SIZES = {"image": (3, 4), "volume": (2, 1, 5)}
OPTIONS = list(itertools.product(("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True)))
CUBIC_OPTIONS = [("bicubic", *rest) for mode, *rest in OPTIONS if mode == "bilinear"]
OPTIONS_OF = {"image": OPTIONS + CUBIC_OPTIONS, "volume": OPTIONS}  # Neither runtime has a cubic volume.


def inputs(sizes):
    """Multiples of 1/16 meet borders, centres and halves exactly. The second entry's points lie anywhere."""
    rng, depth = np.random.default_rng(0), len(sizes)
    image = rng.integers(-8, 9, (2, 2, *sizes))
    steps = np.arange(-48, 49) / 16
    exact = np.stack([steps if axis == 0 else rng.permutation(steps) / 2 for axis in range(depth)], -1)
    grid = np.stack([exact, rng.uniform(-1.6, 1.6, exact.shape)]).reshape(2, *[1] * (depth - 1), -1, depth)
    cotangent = rng.integers(-3, 4, (2, 2, *grid.shape[1:-1]))
    return {"input": np.float32(image), "grid": np.float32(grid), "cotangent": np.float32(cotangent)}


def on_torch(given, options):
    import torch

    image, grid = (torch.tensor(given[name], requires_grad=True) for name in ("input", "grid"))
    result = torch.nn.functional.grid_sample(image, grid, *options)
    result.backward(torch.tensor(given["cotangent"]))
    return {
        "torch": result.detach().numpy(),
        "input_grad": image.grad.numpy(),
        "grid_grad": grid.grad.numpy(),
    }


def on_onnx_runtime(given, options):
    import onnxruntime
    from onnx import TensorProto, helper

    mode, padding, aligns = options
    attributes = {"mode": mode.removeprefix("bi"), "padding_mode": padding, "align_corners": int(aligns)}
    node = helper.make_node("GridSample", ["input", "grid"], ["result"], **attributes)
    *sources, result = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in (*node.input, "result")
    )
    graph = helper.make_graph([node], "sample", sources, [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return {"onnx": session.run(None, {name: given[name] for name in node.input})[0]}


if __name__ == "__main__":
    arrays = {}
    for kind, sizes in SIZES.items():
        given = inputs(sizes)
        results = [on_torch(given, options) | on_onnx_runtime(given, options) for options in OPTIONS_OF[kind]]
        stacked = {name: np.stack([result[name] for result in results]) for name in results[0]}
        arrays |= {f"{kind}.{name}": array for name, array in (given | stacked).items()}
    np.savez_compressed(PATH, **arrays)
