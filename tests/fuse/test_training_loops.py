"""Several steps of each library's usual training loop, with and without `fuse`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training import train_state

import jgather
from tests.flax_nnx import needs_nnx, nnx
from tests.fuse.comparing import assert_same
from tests.fuse.counting import fused_compilations

fuse = jgather.fuse
RNG = np.random.default_rng(0)
BAGS, LABELS = RNG.integers(12, size=(6, 5), dtype=np.int32), RNG.normal(size=(6, 1)).astype(np.float32)
STEPS = 3


def same(f):
    return f


def check_loop(train, placements):
    """`train(*wrappers)` gives the losses and the last state. The first placement has no `fuse`."""
    wanted = train(*placements[0])
    assert len({float(loss) for loss in wanted[0]}) == STEPS
    for number, wrappers in enumerate(placements[1:], 1):
        assert_same(jax.tree.leaves(train(*wrappers)), jax.tree.leaves(wanted), note=f"placement {number}")


def around(jit):
    """Wrappers of a step and of its loss: none, and then `fuse` on each side of `jit` and of the gradient."""
    inside, outside = lambda f: jit(fuse(f)), lambda f: fuse(jit(f))
    return [(jit, same), (fuse, same), (inside, same), (outside, same), (jit, fuse), (same, fuse)]


def nnx_model():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(12, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

        def __call__(self, bags):
            return self.head(self.dropout(self.norm(self.embed(bags).sum(1))))

    return Model(nnx.Rngs(0))


def values_of(*objects):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(nnx.state(objects))]


@needs_nnx
def test_nnx():
    def train(wrap_step, wrap_loss):
        loss = wrap_loss(lambda model, bags: jnp.mean((model(bags) - LABELS) ** 2))

        @wrap_step
        def step(model, optimizer, bags):
            value, gradient = nnx.value_and_grad(loss)(model, bags)
            optimizer.update(model, gradient)
            return value

        model = nnx_model()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, BAGS) for _ in range(STEPS)]
        model.eval()
        return losses, step(model, optimizer, BAGS), values_of(model, optimizer)

    donating = lambda f: fuse(nnx.jit(f, donate_argnums=(0, 1)))
    check_loop(train, [*around(nnx.jit), (donating, same)])


@needs_nnx
@pytest.mark.parametrize("bind", [same, lambda model: model.__call__, lambda model: functools.partial(model)])
def test_an_nnx_model_or_its_method_can_be_the_function(bind):
    plain, model = nnx_model(), nnx_model()
    fused = fuse(bind(model))
    with fused_compilations() as compiled:
        assert_same([fused(BAGS) for _ in range(STEPS)], [plain(BAGS) for _ in range(STEPS)])
    assert_same(values_of(model), values_of(plain))
    assert len(compiled) == 1


@needs_nnx
def test_nnx_cached_partial_may_be_outside():
    def call(model, bags):
        return model(bags)

    if "graph" in inspect.signature(nnx.cached_partial).parameters:  # Later versions of flax must be told.
        mode = {"graph": True, "graph_updates": True}
    else:
        mode = {}
    plain, model, jitted = nnx_model(), nnx_model(), nnx.jit(call, **mode)
    wanted, fused = nnx.cached_partial(jitted, plain, **mode), nnx.cached_partial(fuse(jitted), model, **mode)
    assert_same([fused(BAGS) for _ in range(STEPS)], [wanted(BAGS) for _ in range(STEPS)])
    assert_same(values_of(model), values_of(plain))


@needs_nnx
def test_an_nnx_model_in_a_closure_may_be_read_but_not_changed():
    model = nnx_model()
    fused = fuse(lambda bags: model(bags))
    with pytest.raises(TypeError, match=r"^fuse: .* Pass an nnx object as an argument"):
        fused(BAGS)
    model.eval()
    with fused_compilations() as compiled:
        for _ in range(STEPS):
            model.head.bias[...] += 1
            assert_same(fused(BAGS), model(BAGS))
    assert len(compiled) == 1


@needs_nnx
def test_nnx_objects_keep_their_identities():
    class Box(nnx.Module):
        def __init__(self, count):
            self.count, self.frozen = count, nnx.Param(jnp.ones(2))

    @fuse
    def bump(a, b):
        a.count[...] += 1
        b.count[...] *= 10
        return b, Box(a.count)

    @fuse
    def grow(a, x):
        a.seen = nnx.Intermediate(x * a.count[...])
        a.label = "grown"
        return a

    shared = nnx.Variable(jnp.array(1))
    a, b = Box(shared), Box(shared)
    frozen = a.frozen.get_raw_value()
    for wanted in (20, 210):
        returned, new = bump(a, b)
        assert (returned is b, new.count is shared, shared[...]) == (True, True, wanted)
    assert a.frozen.get_raw_value() is frozen
    for x in (1.0, 2.0):
        assert grow(a, x) is a
    assert (a.label, a.count is shared, a.seen.get_value()) == ("grown", True, 420)


@needs_nnx
def test_nnx_variables_of_numbers_references_and_outer_traces():
    def bump(count, total):
        count.set_value(count.get_value() + 1)
        total[...] += count.get_value()

    count, total = nnx.Variable(0), nnx.Variable(jnp.array(0), ref=True)
    for _ in range(STEPS):
        fuse(bump)(count, total)
    assert (count.get_value(), total[...]) == (3, 6)
    teacher = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    gradient = jax.grad(lambda x: fuse(lambda layer, x: layer(x).sum())(teacher, x))(jnp.ones(2))
    assert_same(gradient, teacher.kernel[:, 0])


class LinenModel(linen.Module):
    wrap: object = same

    @linen.compact
    def __call__(self, bags):
        embed = linen.Embed(12, 8)
        x = self.wrap(lambda table: table[bags].sum(1))(embed.embedding)
        x = linen.Dropout(0.3, deterministic=False)(linen.BatchNorm(use_running_average=False)(x))
        return linen.Dense(1)(x)


def test_linen_and_optax():
    class State(train_state.TrainState):
        statistics: dict

    def train(wrap_step, wrap_loss, wrap_layer=same):
        @wrap_loss
        def loss(params, state, bags):
            variables = {"params": params, "batch_stats": state.statistics}
            rngs = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}
            outputs, changed = state.apply_fn(variables, bags, rngs=rngs, mutable="batch_stats")
            return jnp.mean((outputs - LABELS) ** 2), changed["batch_stats"]

        @wrap_step
        def step(state, bags):
            (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(state.params, state, bags)
            return state.apply_gradients(grads=gradient, statistics=statistics), value

        optimizer = optax.chain(optax.clip(1), optax.sgd(optax.linear_schedule(0.1, 0.01, 5), momentum=0.9))
        apply = LinenModel(wrap_layer).apply
        state = State.create(
            apply_fn=apply, params=start["params"], tx=optimizer, statistics=start["batch_stats"]
        )
        losses = []
        with fused_compilations() as compiled:
            for _ in range(STEPS):
                state, value = step(state, BAGS)
                losses.append(value)
        assert wrap_step is same or len(compiled) <= 1
        return losses, state.replace(step=jnp.asarray(state.step))

    start = jax.jit(LinenModel().init)(jax.random.key(0), BAGS)
    check_loop(train, [*around(jax.jit), (jax.jit, same, fuse)])


def test_a_bound_linen_module_may_be_read_but_not_changed():
    class Outer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return fuse(lambda x: linen.Dense(1)(x))(x)

    with pytest.raises(TypeError, match=r"^fuse: .* `apply`"):
        Outer().init(jax.random.key(0), LABELS)
    fused = fuse(lambda layer, bags: layer(bags).sum(1))
    for value in (1.0, 2.0):
        bound = linen.Embed(12, 8).bind({"params": {"embedding": jnp.full((12, 8), value)}})
        assert fused(bound, BAGS)[0, 0] == 5 * value


def test_equinox():
    import equinox as eqx

    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        dropout: eqx.nn.Dropout
        head: eqx.nn.MLP
        scale: float

        def __call__(self, bag, key):
            x = self.dropout(jax.vmap(self.embed)(bag).sum(0), key=key)
            return self.head(x * self.scale if self.scale > 0 else x)

    def train(wrap_step, wrap_loss):
        @wrap_loss
        def loss(model, key):
            return jnp.mean((jax.vmap(model)(BAGS, jax.random.split(key, len(BAGS))) - LABELS) ** 2)

        @wrap_step
        def step(model, state, key):
            value, gradient = eqx.filter_value_and_grad(loss)(model, key)
            updates, state = optimizer.update(gradient, state)
            return eqx.apply_updates(model, updates), state, value

        model, state, losses = start, optimizer.init(eqx.filter(start, eqx.is_array)), []
        with fused_compilations() as compiled:
            for key in keys:
                model, state, value = step(model, state, key)
                losses.append(value)
        assert wrap_step is same or len(compiled) <= 1
        assert (type(model.scale), type(model.dropout.p)) == (float, float)
        return losses, eqx.filter(model, eqx.is_array)

    keys, optimizer = jax.random.split(jax.random.key(0), STEPS), optax.sgd(0.1, momentum=0.9)
    start = Model(
        eqx.nn.Embedding(12, 8, key=keys[0]), eqx.nn.Dropout(0.3), eqx.nn.MLP(8, 1, 4, 1, key=keys[1]), 0.5
    )
    check_loop(train, around(eqx.filter_jit))


def test_haiku():
    import haiku as hk

    def network(bags, wrap_layer=same):
        x = wrap_layer(lambda table: table[bags].sum(1))(hk.Embed(12, 8).embeddings)
        x = hk.dropout(hk.next_rng_key(), 0.3, hk.BatchNorm(True, True, 0.9)(x, is_training=True))
        return jnp.mean((hk.Linear(1)(x) - LABELS) ** 2)

    def train(wrap_step, wrap_loss, wrap_layer=same):
        loss = wrap_loss(hk.transform_with_state(lambda bags: network(bags, wrap_layer)).apply)

        @wrap_step
        def step(params, state, key):
            (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(params, state, key, BAGS)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient), state, value

        (params, state), losses = start, []
        for key in keys:
            params, state, value = step(params, state, key)
            losses.append(value)
        return losses, params, state

    keys = jax.random.split(jax.random.key(0), STEPS)
    start = jax.jit(hk.transform_with_state(network).init)(keys[0], BAGS)
    check_loop(train, [*around(jax.jit), (jax.jit, same, fuse)])


def test_inside_a_haiku_transform_parameters_may_be_read_but_nothing_changed():
    import haiku as hk

    layer = hk.transform(fuse(lambda x: x * hk.get_parameter("w", (), init=jnp.ones)))
    assert [layer.apply({"~": {"w": np.array(w, np.float32)}}, None, 2.0) for w in (3, 4)] == [6, 8]
    draw = hk.transform(fuse(lambda x: hk.dropout(hk.next_rng_key(), 0.5, x)))
    for call in (lambda key: layer.init(key, LABELS), lambda key: draw.apply({}, key, LABELS)):
        with pytest.raises(TypeError, match=r"^fuse: .* haiku .* `apply`"):
            call(jax.random.key(0))


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    return keras


def test_keras(keras):
    def train(wrap_step, _):
        step, state, losses = wrap_step(model.train_step), start, []
        for _ in range(STEPS):
            logs, state = step(state, (BAGS, LABELS))
            losses.append(logs["loss"])
        return losses, state

    layers = keras.layers
    body = [
        layers.Embedding(12, 8, mask_zero=True),
        layers.GlobalAveragePooling1D(),
        layers.BatchNormalization(),
    ]
    head = [layers.Dropout(0.3), layers.Dense(1, activity_regularizer="l2")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *body, *head])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.optimizer.build(model.trainable_variables)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    start = tuple([variable.value for variable in group] for group in (*groups, model.metrics_variables))
    check_loop(train, around(jax.jit)[:4])


def test_keras_variables_may_be_read_but_not_changed(keras):
    embed = keras.layers.Embedding(12, 8)
    embed.build()
    pool = fuse(lambda bags: embed(bags).sum(1))
    for value in (1.0, 2.0):
        embed.set_weights([np.full((12, 8), value)])
        assert pool(BAGS)[0, 0] == 5 * value
    with keras.StatelessScope([(embed.embeddings, np.full((12, 8), 3.0))]):
        assert pool(BAGS)[0, 0] == 15
    dropout = keras.layers.Dropout(0.5)
    drop = fuse(lambda x: dropout(x, training=True))
    with pytest.raises(TypeError, match=r"^fuse: the function stores an array"):
        drop(LABELS)
    assert dropout(LABELS, training=True).shape == LABELS.shape
    with pytest.raises(TypeError, match=r"^fuse: .* `stateless_call`"), keras.StatelessScope():
        drop(LABELS)


def test_numpyro():
    import numpyro
    from numpyro import distributions, infer
    from numpyro.infer.util import log_density

    def model(wrap_layer=same):
        effects = numpyro.sample("effects", distributions.Normal().expand([12, 1]).to_event(2))
        means = wrap_layer(lambda effects: effects[BAGS].sum(1))(effects)
        numpyro.sample("labels", distributions.Normal(means).to_event(2), obs=LABELS)

    def train(wrap_step, wrap_potential, wrap_layer=same):
        potential = wrap_potential(lambda values: -log_density(model, (wrap_layer,), {}, values)[0])
        kernel = infer.HMC(potential_fn=potential, step_size=0.1, num_steps=2, trajectory_length=None)
        state = kernel.init(jax.random.key(0), 0, {"effects": jnp.zeros((12, 1))}, (), {})
        step, energies = wrap_step(lambda state: kernel.sample(state, (), {})), []
        for _ in range(STEPS):
            state = step(state)
            energies.append(state.energy)
        return energies, state.z

    check_loop(train, [(jax.jit, same), (fuse, same), (jax.jit, fuse), (jax.jit, same, fuse)])
    for refused in (model, lambda: numpyro.sample("x", distributions.Normal())):
        with pytest.raises(TypeError, match=r"^fuse: .* the log density"):
            infer.MCMC(infer.NUTS(fuse(refused)), num_warmup=1, num_samples=1).run(jax.random.key(0))


def test_what_a_library_sets_around_a_call_is_read():
    hk, jmp = pytest.importorskip("haiku"), pytest.importorskip("jmp")
    dense, linear = linen.Dense(2), hk.without_apply_rng(hk.transform(lambda x: hk.Linear(2)(x)))
    params, traces = [model.init(jax.random.key(0), LABELS) for model in (dense, linear)], []

    def f(params, x):
        traces.append(None)
        return dense.apply(params[0], x), linear.apply(params[1], x)

    fused = fuse(f)
    for _ in range(3):
        fused(params, LABELS)
    assert len(traces) == 1
    with linen.intercept_methods(lambda method, args, kwargs, _: 2 * method(*args, **kwargs)):
        assert_same(fused(params, LABELS), f(params, LABELS))
    with hk.mixed_precision.push_policy(hk.Linear, jmp.get_policy("output=bfloat16")):
        assert_same(fused(params, LABELS), f(params, LABELS))
    assert_same(fused(params, LABELS), f(params, LABELS))
