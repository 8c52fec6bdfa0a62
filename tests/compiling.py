"""Compiles the tests' small programs cheaply, since compiling them is most of the suite's time."""

import os
from unittest import mock

import jax
from jax.extend.backend import get_compile_options

# What users get. A program that names these options is compiled so in any test.
FULL_OPTIMIZATION = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
_CHEAP = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):  # Later versions have no choice.
    FULL_OPTIMIZATION["xla_cpu_use_fusion_emitters"] = True
    _CHEAP["xla_cpu_use_fusion_emitters"] = False  # Halves the time again.

_is_cheap = False


def _set_flags(options):
    """XLA keeps each flag until it reads another value. `xla_flags_reset` has it read them more than once."""
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    own = os.environ.get("XLA_FLAGS", "")
    with mock.patch.dict(os.environ, XLA_FLAGS=" ".join(["--xla_flags_reset=true", *flags, own])):
        get_compile_options(num_replicas=1, num_partitions=1)


_set_flags({})  # Before XLA first reads them.


def compile_cheaply(cheaply):
    """Sets how programs are compiled from now on."""
    global _is_cheap
    if cheaply != _is_cheap:
        _is_cheap = cheaply
        _set_flags(_CHEAP if cheaply else FULL_OPTIMIZATION)
        jax.clear_caches()


def pretend_xla_flags(monkeypatch, flags):
    """Only Python sees these. XLA would keep them for all later tests."""
    monkeypatch.setattr(os, "environ", {**os.environ, "XLA_FLAGS": flags})
