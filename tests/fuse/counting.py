import contextlib

import jax


@contextlib.contextmanager
def fused_compilations():
    """Yields a list that gains an item whenever a fused function is compiled by itself."""
    events = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "fused" in fun_name:
            events.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
