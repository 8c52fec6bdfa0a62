"""What a program is: its inputs, and one step in each rival's spelling."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jgather
from benchmarks.harness import COMPILED_TORCH, JAX, OURS, TORCH, torch

Tree = dict[str, Any]
Inputs = tuple[Tree, Tree]  # The state and the batch.
Loss = Callable[[Tree, Tree], Any]
Step = Callable[[Tree, Tree], tuple[Tree, Any]]  # To the next state and a value, which is usually the loss.
Call = tuple[Callable[..., Any], tuple[Any, ...]]  # A function and its arguments.

FUSED, SPARSE = "jgather, fuse", "jgather, sparse"
RATE = np.float32(1e-3)


@dataclass(frozen=True)
class Program:
    """All data is synthetic, in float32 and int32."""

    inputs: Callable[[np.random.Generator, float], Inputs]  # The scale multiplies counts, never widths.
    plain: Step
    ours: Step | None  # With jgather's operators.
    in_torch: Step  # Eager, and updates its state in place.
    # Runs before the clock starts, for what depends only on a fixed graph or on a layout.
    prepare_torch: Callable[[Tree, Tree], Inputs] = lambda state, batch: (state, batch)
    also_in_torch: Step | None = None  # Where the faster spelling depends on the machine or the allocator.
    sparse: Step | None = None  # With `sparse.grad` and `optim.sgd`.
    compiled_in_torch: Step | None = None
    split: tuple[str, ...] = ()  # The inputs that two CPU devices share. PyTorch then sits out.
    tolerance: float = 1e-4  # Of `fuse`, from plain JAX's results.

    @classmethod
    def from_losses(cls, inputs: Any, loss: Loss, torch_loss: Loss) -> "Program":
        """Gradient descent, with no spelling by hand, and with PyTorch's both eager and compiled."""
        compiled = descend_in_torch(compiled_by_torch(torch_loss))
        return cls(inputs, descend(loss), None, descend_in_torch(torch_loss), compiled_in_torch=compiled)

    def jax_steps(self) -> dict[str, Step]:
        """The rivals that run under `jit`. An entry here is checked, timed, tabulated and charted."""
        steps = {OURS: self.ours, FUSED: jgather.fuse(self.plain), SPARSE: self.sparse, JAX: self.plain}
        return {rival: step for rival, step in steps.items() if step}

    def spellings(self, rival: str) -> list[Step]:
        in_torch = {TORCH: [self.in_torch, self.also_in_torch], COMPILED_TORCH: [self.compiled_in_torch]}
        if self.split and rival in in_torch:
            return []
        return [step for step in in_torch.get(rival) or [self.jax_steps().get(rival)] if step]

    def count_spellings(self, rival: str) -> int:
        return len(self.spellings(rival))


@dataclass(frozen=True)
class LibraryProgram:
    """A function that calls another library, on synthetic data. Nothing is donated or passed on."""

    build: Callable[[np.random.Generator, float], Call]
    library: str  # The module that it needs.
    tolerance: float = 1e-4

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None

    def count_spellings(self, rival: str) -> int:
        return int(rival in (FUSED, JAX))


def compiled_by_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile(function)`, but PyTorch is imported only at the first call."""
    compiled = functools.cache(lambda: torch.compile(function))
    return lambda *args: compiled()(*args)


def descend(loss: Loss) -> Step:
    """One step of gradient descent at `batch["rate"]`."""

    def step(params: Tree, batch: Tree) -> tuple[Tree, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        return jax.tree.map(lambda p, g: p - batch["rate"] * g, params, grads), value

    return step


def descend_sparsely(loss: Loss, marks: Any) -> Step:
    def step(params: Tree, batch: Tree) -> tuple[Tree, jax.Array]:
        value, grads = jgather.sparse.value_and_grad(loss, sparse=marks)(params, batch)
        optimizer = jgather.optim.sgd(batch["rate"])
        return jgather.optim.apply_updates(params, optimizer.update(grads, optimizer.init(params))[0]), value

    return step


def descend_in_torch(loss: Loss) -> Step:
    def step(params: Tree, batch: Tree) -> tuple[Tree, Any]:
        leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(params)]
        value = loss(params, batch)
        for leaf, gradient in zip(leaves, torch.autograd.grad(value, leaves), strict=True):
            leaf.detach().sub_(gradient, alpha=float(batch["rate"]))
        return params, value

    return step
