"""Matches the `sparse` prefix tree to the leaves of the parameters."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import keystr

from jgather._base import arguments


def marked_leaves(operator: str, sparse: Any, paths: Sequence[Any]) -> list[bool]:
    """Whether each path is marked. Keys match by name, so a plain dict can mark any kind of container."""
    marks = jax.tree.leaves_with_path(sparse)
    by_names = {
        _names(path): arguments.static_bool(operator, f"sparse{keystr(path)}", mark) for path, mark in marks
    }
    prefixes = []
    for path in paths:
        names = _names(path)
        prefix = next((names[:n] for n in range(len(names) + 1) if names[:n] in by_names), None)
        if prefix is None:
            raise ValueError(
                f"{operator}: sparse must be a prefix tree of the parameters, but it says nothing about "
                f"params{keystr(path)}; got {sparse!r}. Give each leaf, or a subtree above it, True or False."
            )
        prefixes.append(prefix)
    for path, mark in marks:
        if mark and _names(path) not in prefixes:
            raise ValueError(f"{operator}: sparse marks {keystr(path)}, where the parameters have no array.")
    return [by_names[prefix] for prefix in prefixes]


def _names(path: Any) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in path)
