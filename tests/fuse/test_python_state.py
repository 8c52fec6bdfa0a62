"""Python objects that a fused function reads or changes."""

import array
import collections
import concurrent.futures
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import gc
import importlib
import logging
import mmap
import operator
import os
import pickle
import queue
import random
import sys
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from jgather._fuse.calling import cache, snapshots
from tests.fuse.counting import fused_compilations

X = np.ones(2, np.float32)
SCALE = 2


@dataclasses.dataclass
class Settings:
    scale: object = 2

    def apply(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * self.scale

    __call__ = apply


class Plain:
    scale = 2


class Hidden:
    """Keeps its numbers in compiled code, as a table of pandas does."""

    def __init__(self):
        self.memory = mmap.mmap(-1, 2)
        self.write = self.memory.write

    def __array__(self, dtype=None, copy=None):
        return np.array(list(self.memory[:]), np.float32)


class Slotted:
    __slots__ = ("scale",)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    settings: Plain = dataclasses.field(metadata={"static": True})


def as_argument(holder):
    fused = jgather.fuse(lambda x, holder: x * holder.scale)
    return lambda x: fused(x, holder)


def as_static_field(holder):
    fused = jgather.fuse(lambda layer: layer.weight * layer.settings.scale)
    return lambda x: fused(Layer(x, holder))


WAYS_TO_REACH = {
    "dataclass argument": (Settings, as_argument),
    "plain argument": (Plain, as_argument),
    "argument with slots": (Slotted, as_argument),
    "static field": (Plain, as_static_field),
    "closure": (Plain, lambda holder: jgather.fuse(lambda x: x * holder.scale)),
    "closure, whole": (Settings, lambda holder: jgather.fuse(lambda x: x * vars(holder)["scale"])),
    "default": (Plain, lambda holder: jgather.fuse(lambda x, holder=holder: x * holder.scale)),
    "method": (Settings, lambda holder: jgather.fuse(holder.apply)),
    "callable": (Settings, jgather.fuse),
    "partial": (Settings, lambda holder: jgather.fuse(functools.partial(Settings.apply, holder))),
    "class": (lambda: type("Config", (), {}), lambda holder: jgather.fuse(lambda x: x * holder.scale)),
}


@pytest.mark.parametrize("way", WAYS_TO_REACH)
def test_a_changed_attribute_is_read_and_only_a_new_trace_is_compiled(way):
    make, fuse_with = WAYS_TO_REACH[way]
    holder = make()
    fused = fuse_with(holder)
    with fused_compilations() as compiled:
        for scale in (jnp.asarray(3 * X), jnp.asarray(4 * X), 5 * X):
            holder.scale = scale
            assert fused(X).tolist() == fused(X).tolist() == scale.tolist()
    assert len(compiled) == 1


def test_changed_globals_containers_and_numpy_arrays_are_read(monkeypatch):
    table, large, shift = {"terms": [1]}, np.zeros(100_000), 0
    helper = lambda x: x * SCALE
    f = lambda x: helper(x) + sum(table["terms"]) + float(large[0]) + shift
    fused = jgather.fuse(f)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3),
        lambda: table["terms"].append(10),
        lambda: table.update(terms=[5]),
        lambda: large.fill(100),
    ]
    for change in changes:
        change()
        assert fused(X).tolist() == f(X).tolist()
    shift = 1000
    assert fused(X).tolist() == f(X).tolist() == [1108] * 2


@pytest.mark.parametrize(("size", "traces"), [(10, 3), (100_001, 3), (5_000_000, 6)])
def test_a_change_to_single_numbers_of_a_numpy_array_is_read(size, traces):
    data, log = np.zeros(size, np.float32), []
    view = data[::-1]
    view.flags.writeable = False
    fused = jgather.fuse(lambda x: log.append(0) or x * float(view[-2] - view[-3]))
    for first, second in [(0, 0), (3, 0), (0, 3)]:
        data[1:3] = first, second
        assert fused(X)[0] == fused(X)[0] == first - second
    assert len(log) == traces


def test_a_long_function_gets_a_checksum_of_the_arrays_that_can_matter(monkeypatch):
    table, frozen, counted = np.zeros((3, 500_001), np.float32), np.ones(10**7), np.ones(10**7)
    frozen.flags.writeable, log, read, checksum = False, [], set(), snapshots._checksum
    monkeypatch.setattr(snapshots, "_checksum", lambda x: read.add(x.shape) or checksum(x))

    @jgather.fuse
    def fused(x):
        log.append(0)
        return sum(jnp.sum(table) for _ in range(20)) + frozen[0] + len(counted) / counted.size

    assert (jax.jit(fused)(X), read) == (2, set())
    assert [fused(X) for _ in range(4)] == [2] * 4
    assert (len(log), read) == (3, {table.shape})
    table[1, 7] = 5
    assert fused(X) == 102


def test_more_objects_than_can_be_recorded_are_read():
    numbers, holders = [2] * 600_000, [Settings() for _ in range(50_000)]
    for f, change in [
        (lambda x: x * numbers[-5], lambda: numbers.__setitem__(-5, 3)),
        (lambda x: x * holders[-5].scale, lambda: setattr(holders[-5], "scale", 3)),
    ]:
        assert jgather.fuse(f)(X)[0] == 2
        change()
        assert jgather.fuse(f)(X)[0] == 3


def test_old_batches_are_not_kept(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 100)
    fused, references = jgather.fuse(lambda batch: batch.scale * 2), []
    for _ in range(20):
        references.append(weakref.ref(batch := Settings(jnp.ones(100))))
        fused(batch)
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 9


def test_each_thread_reads_its_own_state():
    local = threading.local()
    fused = jgather.fuse(lambda x: x * local.scale)

    def call_with(scale):
        local.scale = scale
        return fused(X)[0]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [call_with(2), pool.submit(call_with, 3).result()] == [2, 3]


def test_a_fused_method_is_copied_and_pickled_with_its_object():
    original = Settings()
    original.fused = jgather.fuse(original.apply)
    assert original.fused(X)[0] == 2
    for twin in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        twin.scale = 3
        assert (twin.fused(X)[0], original.fused(X)[0]) == (3, 2)


def test_state_in_rarer_places_is_read(monkeypatch):
    def helper(x):
        return x * helper.scale

    def imports(x):
        from tests.fuse import test_python_state

        return x * test_python_state.SCALE

    def imports_nearby(x):
        from .test_python_state import SCALE

        return x * SCALE

    helper.scale, settings, values, numbers = 2, Settings(), {"a": 2}, array.array("f", [2])
    variable, ordered = contextvars.ContextVar("scale", default=2), collections.OrderedDict(a=2, b=3)
    view, proxy, weak, identity = (
        values.values(),
        types.MappingProxyType(values),
        weakref.ref(settings),
        lambda x: x,
    )
    masked, boxed, child = np.ma.array([1.0, 2.0]), np.array([Settings()]), type("Child", (Plain,), {})()
    hidden, words = Hidden(), np.array(["a", "bb"])
    for f, change in [
        (lambda x: x * float(masked.sum()), lambda: masked.__setitem__(0, np.ma.masked)),
        (lambda x: x * boxed[0].scale, lambda: setattr(boxed[0], "scale", 3)),
        (lambda x: x * sum(map(len, words)), lambda: words.fill("a")),
        (lambda x: x * child.scale, lambda: setattr(type(child), "scale", 3)),
        (lambda x: x * np.asarray(hidden), lambda: hidden.write(b"3")),
        (helper, lambda: setattr(helper, "scale", 3)),
        (imports, lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)),
        (imports_nearby, lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 4)),
        (lambda x: identity(x), lambda: setattr(identity, "__code__", (lambda x: -x).__code__)),
        (lambda x: settings.apply(x), lambda: monkeypatch.setattr(Settings, "scaled", lambda _, x: -x)),
        (lambda x: x * weak().scale, lambda: setattr(settings, "scale", 3)),
        (lambda x: x * variable.get(), lambda: variable.set(3)),
        (lambda x: x * sum(view), lambda: values.update(a=3)),
        (lambda x: x * proxy["a"], lambda: values.update(a=4)),
        (lambda x: x * numbers[0], lambda: numbers.insert(0, 3)),
        (lambda x: x * next(iter(ordered.values())), lambda: ordered.move_to_end("a")),
    ]:
        before = jgather.fuse(f)(X).tolist()
        change()
        assert jgather.fuse(f)(X).tolist() == f(X).tolist() != before


def test_state_that_is_replaced_whole_or_reached_indirectly_is_read(monkeypatch, tmp_path):
    def helper(x, scale=2):
        return x * scale * getattr(helper, "factor", 1)

    class Doubled(Settings):
        def scaled(self, x):
            return x * 2 * self.scale

    class Decorated:
        __call__ = staticmethod(lambda x: x * settings.scale)

    def rescale():
        settings.scale += 1

    (tmp_path / "bare_package").mkdir()
    (tmp_path / "bare_package" / "config.py").write_text("scale = 2")
    monkeypatch.syspath_prepend(tmp_path)
    config, package = importlib.import_module("bare_package.config"), sys.modules["bare_package"]
    made = types.ModuleType("made")
    made.scale, settings, records, number = 2, Settings(), np.ones(1, [("scale", "f4")]), ctypes.c_float(2)
    by_default, by_value = contextvars.ContextVar("a", default=settings), contextvars.ContextVar("b")
    by_value.set(settings)
    proxies, record, decorated = [weakref.proxy(settings), weakref.proxy(Settings())], records[0], Decorated()
    factory, caller = collections.defaultdict(lambda: settings), operator.methodcaller("__call__", settings)
    names = ["a"]
    count, universal = names.__len__, np.frompyfunc(lambda x: x * settings.scale, 1, 1)
    for f, change in [
        (lambda x: x * settings.scale, lambda: setattr(settings, "__dict__", {"scale": 3})),
        (settings, lambda: setattr(settings, "__dict__", {"scale": 4})),
        (lambda x: settings.scaled(x), lambda: setattr(settings, "__class__", Doubled)),
        (lambda x: x * package.config.scale, lambda: setattr(config, "scale", 3)),
        (lambda x: x * made.scale, lambda: setattr(made, "scale", 3)),
        (helper, lambda: setattr(helper, "factor", 3)),
        (helper, lambda: setattr(helper, "__defaults__", (3,))),
        (lambda x: x * globals()["SCALE"], lambda: monkeypatch.setitem(globals(), "SCALE", 3)),
        (lambda x: x * record["scale"], lambda: records["scale"].fill(3)),
        (lambda x: x * number.value, lambda: setattr(number, "value", 3)),
        (lambda x: x * count(), lambda: names.append("b")),
        (lambda x: decorated(x), rescale),
        (lambda x: x * by_default.get().scale, rescale),
        (lambda x: by_value.get()(x), rescale),
        (lambda x: x * proxies[0].scale, rescale),
        (lambda x: x * factory.default_factory().scale, rescale),
        (lambda x: x * caller(lambda settings: settings.scale), rescale),
        (lambda x: x * float(universal(1)), rescale),
    ]:
        fused = jgather.fuse(f)
        before = fused(X).tolist()
        change()
        assert fused(X).tolist() == f(X).tolist() != before


def test_attributes_of_values_and_of_namespaces_are_read():
    class Mode(enum.Enum):
        TRAIN = 1

    class Rate(float):
        pass

    class Meta(type):
        pass

    class Config(metaclass=Meta):
        pass

    def look_up(name):
        return getattr(settings, name)

    settings, mode, rate, lazy = Settings(), Mode.TRAIN, Rate(1), types.ModuleType("lazy")
    lazy.__getattr__ = look_up
    for f, owner in [
        (lambda x: x * mode.scale, mode),
        (lambda x: x * rate.scale, rate),
        (lambda x: x * Config.scale, Meta),
        (lambda x: x * lazy.scale, settings),
    ]:
        fused = jgather.fuse(f)
        for owner.scale in (2, 3):
            assert fused(X).tolist() == f(X).tolist()


@pytest.mark.parametrize("size", [None, 4])
def test_what_a_memoized_function_hands_out_is_watched(size):
    @functools.lru_cache(size)
    def settings(name):
        return {"scale": 2}

    def f(x):
        traces.append(None)
        return x * settings("a")["scale"] * settings("b")["scale"]

    fused, traces = jgather.fuse(f), []
    for change in (lambda: None, lambda: settings("a").update(scale=3), settings.cache_clear):
        change()
        assert fused(X).tolist() == fused(X).tolist() == f(X).tolist()
    traces.clear()
    settings("a")
    fused(X)
    assert not traces


@pytest.mark.parametrize("size", [None, 4])
def test_a_memoized_function_is_not_left_with_a_tracer(size):
    @functools.lru_cache(size)
    def frequencies(count):
        return jnp.arange(count) * 2.0

    def f(x):
        return x * frequencies(len(x))

    with pytest.raises(TypeError, match=r"^fuse: the function stores an array in `frequencies`"):
        jgather.fuse(f)(X)
    assert f(X).tolist() == jgather.fuse(f)(X).tolist()


def test_what_is_only_written_is_watched_too(monkeypatch):
    def set_global(x, is_lost):
        global SCALE
        SCALE = x if is_lost else 5
        return x

    def set_on_itself(x):
        set_on_itself.last = x
        return x

    def set_on_a_class(x):
        Plain.last = x
        return x

    monkeypatch.setitem(globals(), "SCALE", 2)
    for f in (functools.partial(set_global, is_lost=True), set_on_itself, set_on_a_class):
        with pytest.raises(TypeError, match=r"^fuse: the function stores an array in `(SCALE|last)`"):
            jgather.fuse(f)(jnp.asarray(X))
    assert (SCALE, hasattr(set_on_itself, "last"), hasattr(Plain, "last")) == (2, False, False)
    for before in (5, 2):
        monkeypatch.setitem(globals(), "SCALE", before)
        jgather.fuse(set_global)(X, False)
        assert SCALE == 5


def test_the_methods_of_an_argument_are_watched(monkeypatch):
    class Tree(collections.namedtuple("Tree", "shift")):
        def apply(self, x):
            return x * SCALE

    class Choice(enum.IntEnum):
        FIRST = 1

        def apply(self, x):
            return x * SCALE

    fused = jgather.fuse(lambda own, x: own.apply(x))
    for scale in (2, 3):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        assert [fused(own, X)[0] for own in (Tree(X), Choice.FIRST)] == [scale, scale]


def test_settings_that_are_equal_but_differ_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        scale: object
        shift: int = dataclasses.field(compare=False)

    f, x = lambda x, settings: x * settings.scale + settings.shift, jnp.int32(2**30)
    for settings in (Frozen(4, 0), Frozen(4.0, 0), Frozen(4, 1)):
        assert jgather.fuse(f)(x, settings) == f(x, settings)


def test_arrays_in_static_fields_are_told_apart():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Graph:
        nodes: jax.Array
        ids: np.ndarray = dataclasses.field(metadata={"static": True})

    fused = jgather.fuse(lambda graph: graph.nodes[graph.ids].sum())
    first, second = (Graph(jnp.arange(4.0), np.array(ids)) for ids in ([0, 1], [2, 3]))
    assert [fused(graph) for graph in (first, second, second, first)] == [1, 5, 5, 1]


def test_a_count_that_would_overflow_as_an_array_stays_an_int():
    step = jgather.fuse(lambda state: {"x": state["x"] + 1, "tokens": state["tokens"] + 10**9})
    assert step(step(step({"x": X, "tokens": 0})))["tokens"] == 3 * 10**9


@pytest.mark.parametrize(
    "source",
    ["counter", "generator", "legacy", "random", "global", "iterator", "queue", "stack", "list", "array"],
)
def test_state_that_the_function_advances_gives_a_new_value_each_time(source):
    def make():
        count, rng, numbers, stack = 0, np.random.default_rng(0), iter(range(9)), [4, 5, 6]
        total, batches = np.zeros(2, np.float32), queue.SimpleQueue()
        for number in range(9):
            batches.put(number)
        np.random.seed(0)
        random.seed(0)

        def counter(x):
            nonlocal count
            count += 1
            return x * count

        legacy, standard = np.random.RandomState(0), random.Random(0)
        advance = {
            "legacy": lambda x: x * np.float32(legacy.rand()),
            "random": lambda x: x * np.float32(standard.random()),
            "counter": counter,
            "generator": lambda x: x * rng.random(2, np.float32),
            "iterator": lambda x: x * next(numbers),
            "global": lambda x: x * np.float32(np.random.rand() + random.random()),
            "queue": lambda x: x * batches.get(),
            "stack": lambda x: x * stack.pop(),
            "list": lambda x: stack.append(0) or x * len(stack),
            "array": lambda x: x * np.add(total, 1, out=total),
        }[source]
        # The first traces fail on the rate, or find the counter, after they have advanced the state.
        return lambda state, rate: {"x": advance(X) * (1 if rate > 0 else 2), "step": state["step"] + 1}

    run = lambda f: [f({"x": X, "step": 0}, 0.5)["x"].tolist() for _ in range(3)]
    assert run(jgather.fuse(make())) == run(make())


def test_an_error_of_the_function_is_raised_and_what_it_did_until_then_stays():
    waiting = [1, 2]

    def f(x, ids):
        waiting.pop()
        if (ids < 0).any():
            raise LookupError("a negative id")
        return x[ids]

    with pytest.raises(LookupError, match="a negative id"):
        jgather.fuse(f)(X, np.array([-1]))
    assert waiting == [1]


def test_what_the_function_does_not_read_causes_no_trace():
    traces = []

    class Trainer:
        def __init__(self):
            self.rate, self.params, self.history = 0.5, jnp.ones(2), []

        def step(self, params):
            traces.append(None)
            return params * self.rate

    trainer = Trainer()
    step = jgather.fuse(trainer.step)
    for _ in range(3):
        trainer.params = step(trainer.params)
        trainer.history.append(trainer.params)
    assert (trainer.params.tolist(), len(traces)) == ([0.125] * 2, 1)


def test_equal_settings_share_a_compilation():
    fused = jgather.fuse(lambda x, settings: jax.nn.relu(x * settings.scale))
    with fused_compilations() as compiled:
        assert [fused(X, Settings(2))[0] for _ in range(3)] == [2] * 3
    assert len(compiled) == 1


def test_a_number_that_keeps_changing_stops_causing_compilations():
    f = lambda x, step: x + jax.random.uniform(jax.random.fold_in(jax.random.key(0), step)) / (1 + step)
    fused = jgather.fuse(f)
    with fused_compilations() as compiled:
        for step in [*range(5), 0]:
            np.testing.assert_allclose(fused(X, step), f(X, step), rtol=1e-6)
    assert len(compiled) == 2


def test_a_counter_in_a_state_is_traced_unless_its_value_is_needed():
    traces = []

    def step(state):
        traces.append(None)
        return {
            "x": state["x"][: state["size"]] + state["step"],
            "step": state["step"] + 1,
            "size": state["size"],
        }

    def branching(state):
        return {**state, "x": state["x"] * (2 if state["step"] % 2 else 1), "step": state["step"] + 1}

    state = other = {"x": jnp.ones(2), "step": 0, "size": 2}
    with fused_compilations() as compiled:
        for _ in range(6):
            state = jgather.fuse(step)(state)
    assert (state["x"][0], state["step"], type(state["size"])) == (16, 6, int)
    assert (len(compiled), len(traces)) == (1, 2)
    for _ in range(4):
        other = jgather.fuse(branching)(other)
    assert (other["x"][0], other["step"]) == (4, 4)


def test_a_derivative_rule_follows_its_settings():
    def f(x, settings):
        flip = jax.custom_vjp(lambda x: x)
        flip.defvjp(lambda x: (x, None), lambda _, g: (g * settings.scale,))
        return flip(x).sum()

    settings, gradient = Settings(), jax.grad(jgather.fuse(f))
    assert jgather.fuse(f)(X, settings) == 2
    for settings.scale in (2, -1):
        assert gradient(X, settings).tolist() == [settings.scale] * 2
    with fused_compilations() as compiled:
        gradient(X, settings)
    assert not compiled


def test_the_derivative_rules_of_jax_are_compiled_once_whatever_changes():
    def loss(w):
        return jgather.fuse(with_closure)(X, Settings(w))

    def with_closure(x, settings):
        return jax.nn.softplus(jax.nn.relu(x * settings.scale)).sum()

    jax.grad(loss)(1.0)
    with fused_compilations() as compiled:
        assert [jax.grad(loss)(w) for w in (-1.0, 50.0)] == [0, 2]
    assert not compiled


CHANGES = {
    "item": (lambda: {"n": X}, lambda x, state: state.update(n=state["n"] + x)),
    "number": (lambda: {"n": 0}, lambda x, state: state.update(n=1)),
    "new key": (dict, lambda x, state: state.update(n=x)),
    "inner list": (lambda: ([],), lambda x, state: state[0].append(x)),
    "field": (lambda: Layer(X, None), lambda x, state: setattr(state, "weight", x)),
    "attribute": (Settings, lambda x, state: setattr(state, "scale", 3)),
    "new attribute": (Plain, lambda x, state: setattr(state, "last", x)),
    "set": (set, lambda x, state: state.add(1)),
    "list in an object": (lambda: Settings([]), lambda x, state: state.scale.append(1)),
}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["alone", "under jit"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_an_argument_is_refused_and_undone(name, transform):
    make, change = CHANGES[name]
    state = make()
    before = repr(getattr(state, "__dict__", state))
    fused = jgather.fuse(lambda x, state: (change(x, state), 2 * x))
    with pytest.raises(TypeError, match=r"^fuse: the function (changes|stores) .* Return"):
        transform(lambda x: fused(x, state))(X)
    assert repr(getattr(state, "__dict__", state)) == before


def test_an_array_that_would_be_lost_is_refused():
    losses = []
    with pytest.raises(TypeError, match=r"^fuse: the function stores an array in `losses`"):
        jgather.fuse(lambda x: (losses.append(x.sum()), x))(X)
    assert not losses
    with pytest.raises(TypeError, match=r"^fuse: the function stores an array in `loss`.* pytree"):
        jgather.fuse(lambda x: (x, types.SimpleNamespace(loss=x.sum())))(X)
    with pytest.raises(TypeError, match=r"^fuse: the function returns no array"):
        jgather.fuse(lambda x: None)(X)


def test_a_branch_on_an_array_is_refused():
    with pytest.raises(TypeError, match=r"^fuse: the function needs the values .* `lax.cond`"):
        jgather.fuse(lambda x: x if x[0] > 0 else -x)(jnp.ones(2))
    with pytest.raises(TypeError, match=r"^fuse: the function needs the values .* Python number"):
        jgather.fuse(lambda x, size: x[:size])(X, jnp.array(1))


def test_a_numpy_array_whose_values_are_needed_is_static():
    fused, mask = jgather.fuse(lambda x, mask, names: x[mask] * len(names)), np.array([True, False])
    for wanted in ([2], [2, 4]):
        assert fused(jnp.array([1, 2]), mask, np.array(["a", "b"])).tolist() == wanted
        mask[1] = True


def test_a_callback_that_keeps_records_causes_no_compilation():
    traces, log, latest = [], [], {}

    def logging(x):
        traces.append(None)
        jax.debug.callback(lambda x: log.append(x), x)

    def recording(x, name):
        jax.debug.callback(lambda x: latest.update({name: x}), x)

    with fused_compilations() as compiled:
        for step in range(3):
            jgather.fuse(logging)(X * step)
            jgather.fuse(recording)(X * step, "first")
            jax.effects_barrier()
    assert (len(traces), len(log), len(compiled)) == (1, 3, 2)
    jgather.fuse(recording)(X, "second")
    jax.effects_barrier()
    assert {name: x[0] for name, x in latest.items()} == {"first": 2, "second": 1}


def test_a_callback_writes_to_the_array_that_it_was_given():
    def f(x, holder):
        target = holder.scale
        jax.debug.callback(lambda x: np.copyto(target, x), x)

    holders = [Settings(np.zeros(2)), Settings(np.zeros(2))]
    for value, holder in zip((0, 3), holders, strict=True):
        jgather.fuse(f)(X * value, holder)
        jax.effects_barrier()
    assert [holder.scale[0] for holder in holders] == [0, 3]


def test_a_cached_property_is_no_change():
    class Lazy:
        @functools.cached_property
        def scale(self):
            return 3

    assert as_argument(Lazy())(X).tolist() == [3, 3]


def test_an_object_that_holds_its_fused_function_can_be_collected():
    def make():
        holder = Settings()
        holder.fused = jgather.fuse(lambda x: x * vars(holder)["scale"])
        holder.fused(X)
        return weakref.ref(holder)

    reference = make()
    gc.collect()
    assert reference() is None


def test_no_tracer_of_an_outer_trace_is_kept():
    scaled = jgather.fuse(lambda x, settings: x * settings.scale)
    with jax.checking_leaks():
        assert jax.jit(lambda x: scaled(x, Settings(x + 1)))(X).tolist() == [2, 2]


def test_a_small_numpy_constant_is_compiled_in_until_it_changes():
    ids, table = (
        np.arange(400_000, dtype=np.int32) % 50,
        np.linspace(0, 1, 150, dtype=np.float32).reshape(50, 3),
    )
    shifts, scales = np.float32([0, 7, 0]), np.float32([1, 1, 5])
    inner = jax.jit(lambda x: x + np.float32([0, 0, 9]))
    f = lambda table, ids: jax.ops.segment_sum(inner(table[ids] * scales + shifts) ** 2, ids, 50)
    (listing,) = jgather.explain(f, table, ids).listings
    assert all(f" {number}.0" in listing for number in (5, 7, 9))
    fused = jgather.fuse(f)
    with fused_compilations() as compiled:
        for place in (None, 0, 2, 1, None):
            shifts[:] = [0, 7, 0] if place is None else np.eye(3)[place]
            expected = 8000 * (table.astype(np.float64) * scales + shifts + [0, 0, 9]) ** 2
            np.testing.assert_allclose(fused(table, ids), expected, 1e-5)
    assert len(compiled) == 2
    scales[0] = 3
    expected = 8000 * (table.astype(np.float64) * scales + shifts + [0, 0, 9]) ** 2
    np.testing.assert_allclose(jax.jit(fused)(table, ids), expected, 1e-5)


def test_state_inside_any_compiled_object_is_read():
    settings = Settings(2)
    holders = slice(settings), types.CellType(settings), StopIteration(settings)
    readers = [
        lambda x, box=holders[0]: x * box.stop.scale,
        lambda x, box=holders[1]: x * box.cell_contents.scale,
        lambda x, box=holders[2]: x * box.value.scale,
    ]
    for reader in readers:
        fused = jgather.fuse(reader)
        for settings.scale in (2, 3):
            assert fused(X)[0] == settings.scale


def spawning():
    sequence = np.random.SeedSequence(0)
    return lambda x: x * np.random.default_rng(sequence.spawn(1)[0]).normal()


def drawing_bits():
    bits = np.random.PCG64(0)
    return lambda x: x * np.random.Generator(bits).normal()


@pytest.mark.parametrize("make", [spawning, drawing_bits])
def test_the_parts_of_a_numpy_generator_advance(make):
    plain, fused = make(), jgather.fuse(make())
    assert [fused(X)[0] for _ in range(3)] == [plain(X)[0] for _ in range(3)]


def test_state_that_only_compiled_code_can_see_is_read():
    from scipy.spatial import cKDTree

    tree = cKDTree([[1.0]])
    fused = jgather.fuse(lambda x, tree=tree: x * tree.n)
    assert fused(X)[0] == 1
    tree.__init__([[1.0], [2.0]])
    assert fused(X)[0] == 2


def test_a_float_in_the_name_of_a_result_keeps_its_value():
    def f(x, levels):
        return {f"q{q}": jnp.quantile(x, q) for q in levels}, str(levels[0])

    assert jgather.fuse(f)(jnp.arange(5.0), (0.25, 0.5)) == ({"q0.25": 1, "q0.5": 2}, "0.25")


def test_a_derivative_rule_follows_what_no_snapshot_sees(monkeypatch):
    def f(x):
        scale, same = float(os.environ["SCALE"]), jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        return same(x)

    for scale in (1, 2, 3):
        monkeypatch.setenv("SCALE", str(scale))
        assert jax.grad(jgather.fuse(f))(1.0) == scale


def test_a_small_array_is_watched_even_if_it_is_locked():
    scale = np.ones(1)
    fused = jgather.fuse(lambda x: x * scale)
    for value in (1, 2):
        scale.flags.writeable = True
        scale[...] = value
        scale.flags.writeable = False
        assert fused(X)[0] == value


def test_a_generator_that_the_function_makes_without_a_seed_gives_new_draws():
    fused = jgather.fuse(lambda x: x * np.random.default_rng().normal(size=len(x)))
    assert len({float(fused(X)[0]) for _ in range(3)}) == 3
    traces = []
    seeded = jgather.fuse(lambda x: traces.append(None) or x * np.random.default_rng(0).normal())
    assert (seeded(X)[0], len(traces)) == (seeded(X)[0], 1)


def test_the_level_of_a_logger_is_read():
    log = logging.Logger("training", logging.INFO)
    fused = jgather.fuse(lambda x: x * log.getEffectiveLevel())
    assert fused(X)[0] == logging.INFO
    log.setLevel(logging.DEBUG)
    assert fused(X)[0] == logging.DEBUG


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_keeps_its_product():
    assert jgather.fuse(lambda x, a: x * (a * a)[0, 0])(X, np.matrix([[1.0, 2], [3, 4]]))[0] == 7
