"""Compiles the tests' small programs cheaply, since compiling them is most of the suite's time."""

import jax
from jax._src import compiler

# A program with options of its own is compiled as asked, so these restore what users get.
FULL_OPTIMIZATION = {"xla_backend_optimization_level": 3}

_CHEAP = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _CHEAP["xla_cpu_use_fusion_emitters"] = False  # Halves the time again. Later versions have no choice.

_usual_options = compiler.get_compile_options


def _cheap_options(*args, env_options_overrides=None, **kwargs):
    return _usual_options(*args, env_options_overrides=env_options_overrides or _CHEAP, **kwargs)


def compile_cheaply(cheaply):
    """Sets how programs are compiled from now on. XLA_FLAGS would not do: a process reads it only once."""
    wanted = _cheap_options if cheaply else _usual_options
    if compiler.get_compile_options is not wanted:
        compiler.get_compile_options = wanted
        jax.clear_caches()
