"""The command line of `python -m jgather`."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

from jgather._demo.comparison import BATCH, compare
from jgather._demo.text import english_ids

__all__: list[str] = []

_MAX_ELEMENTS = 2**28  # The comparison holds several arrays the size of the table, and of one step's rows.


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m jgather",
        description="Trains small word vectors in plain JAX and with jgather, and compares the whole step's "
        "time and memory, and the gradients' error.",
    )
    parser.add_argument(
        "ids", nargs="?", type=Path, help="a .npy file of integer ids (default: English text)"
    )
    parser.add_argument("--rows", type=_positive, help="rows in the table (default: the largest id plus 1)")
    parser.add_argument("--width", type=_positive, default=128, help="columns in the table (default: 128)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"])
    parser.add_argument("--steps", type=_positive, default=30, help="training steps (default: 30)")
    return parser


def _load(path: Path) -> np.ndarray:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ValueError(f"{path} is not a .npy file of integer ids; write one with numpy.save") from None
    if ids.dtype.kind not in "iu" or ids.size == 0:
        raise ValueError(f"{path} holds no integer ids, but {ids.dtype} of shape {ids.shape}")
    return ids.ravel()


def _checked_rows(ids: np.ndarray, rows: int | None, width: int) -> int:
    lowest, highest = int(ids.min()), int(ids.max())
    rows = rows or highest + 1
    if lowest < 0:
        raise ValueError(f"ids must be 0 or more, but one is {lowest}; leave padding out of the file")
    if highest >= rows:
        raise ValueError(f"id {highest} does not fit a table of {rows} rows; raise --rows or leave it out")
    if max(rows, BATCH) * width > _MAX_ELEMENTS:
        raise ValueError(
            f"{rows} rows of width {width} are too many: the table, and the rows of one step, may each hold "
            f"{_MAX_ELEMENTS:,} numbers; lower --width or renumber the ids"
        )
    return rows


def _main(argv: list[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        ids = english_ids() if options.ids is None else _load(options.ids)
        rows = _checked_rows(ids, options.rows, options.width)
    except ValueError as error:
        sys.exit(f"jgather: {error}")
    print(f"Ids from {options.ids or 'the English text of the Python language reference'}")
    with jax.enable_x64(options.dtype == "float64"):
        compare(ids, rows, options.width, options.dtype, options.steps)


if __name__ == "__main__":
    _main()
