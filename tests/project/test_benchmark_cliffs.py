"""The benchmark's random programs cover what they should, agree in both spellings, and can fail."""

import argparse
import re

import pytest

from benchmarks import harness, report
from benchmarks.__main__ import parse_seeds
from benchmarks.cliffs import ours, recipes, suite
from benchmarks.harness import JAX, OURS

pytestmark = pytest.mark.any_jax

RECIPES = [recipes.draw(seed) for seed in range(1000)]


def small(**wanted):
    """A recipe at a size that costs only its compilation."""
    sizes = {
        "rows": 30,
        "lookups": 24,
        "bag": 4,
        "width": 6,
        "heads": 1,
        "calls": 1 + ("surroundings" in wanted),
    }
    call = {"operator": "gather", "reduce": "", "form": "rows", "weighted": False, "include_self": True}
    rest = {"dtype": "float32", "skew": "zipf", "gradient": False, "surroundings": "alone", "donated": False}
    return recipes.Recipe(seed=0, **sizes | call | rest | wanted)


def test_a_seed_is_enough_to_draw_a_program_again():
    assert recipes.draw(7) == RECIPES[7]
    assert len({recipe.describe() for recipe in RECIPES}) == len(RECIPES)


def test_the_draws_cover_every_kind_of_call():
    for choices, field in ((recipes.REDUCTIONS, "reduce"), (recipes.FORMS, "form")):
        wanted = {(operator, choice) for operator in choices for choice in choices[operator]}
        assert {(r.operator, getattr(r, field)) for r in RECIPES} == wanted
    assert {1, 2, 3, 4} <= {r.width for r in RECIPES}
    assert len({(r.surroundings, r.gradient, r.donated) for r in RECIPES}) == 12
    assert min(r.lookups * r.calls * r.width for r in RECIPES) > 2**15


@pytest.mark.parametrize(
    "wanted",
    [
        {"operator": "gather", "form": "pairs", "gradient": True, "surroundings": "scan"},
        {"operator": "scatter", "form": "columns", "reduce": "mean", "include_self": False},
        {"operator": "scatter", "form": "elements", "reduce": "set", "skew": "distinct", "donated": True},
        {"operator": "gather_reduce", "form": "padded", "reduce": "min", "surroundings": "unrolled"},
        {"operator": "gather_reduce", "form": "offsets", "reduce": "sum", "weighted": True, "heads": 2},
        {"operator": "gather_dot", "form": "two tables", "gradient": True, "donated": True},
        {"operator": "segment", "form": "", "reduce": "logsumexp", "gradient": True},
    ],
    ids=lambda wanted: "-".join(map(str, wanted.values())),
)
def test_both_spellings_agree(wanted):
    comparison = suite.comparison(small(**wanted))
    for (spelling,) in comparison.rivals.values():
        spelling.run()  # A donated table must not be the one that the check needs.
        assert harness.relative_error(spelling.outcome(), comparison.expected) < 1e-5


def test_a_table_that_never_wins_raises_no_alarm():
    """Its gradient is zero, where JAX's own leaves the residue of a subtraction."""
    recipe = small(operator="scatter", reduce="min", gradient=True, rows=1, lookups=5000, skew="uniform")
    assert harness.measure(suite.comparison(recipe), rounds=1)[OURS]["error"] < 1e-5


def test_a_wrong_gradient_in_a_step_is_noticed(monkeypatch):
    right = ours.gather
    monkeypatch.setattr(ours, "gather", lambda *args, **arrays: 1.01 * right(*args, **arrays))
    recipe = small(gradient=True, donated=True)
    with pytest.raises(AssertionError, match="jgather is off by"):
        harness.measure(suite.comparison(recipe), rounds=1)


@pytest.mark.parametrize(("times", "ours_ms"), [([3, 2, 1, 2], 1000), ([1, 2], 1000), ([3, 2, 4, 2], 3000)])
def test_only_an_apparent_loser_is_timed_again(monkeypatch, times, ours_ms):
    clock = iter(times)
    monkeypatch.setattr(harness, "_time_one_turn", lambda *_: next(clock))
    comparison = suite.comparison(small())
    assert harness.measure(comparison, rounds=1)[OURS]["ms"] == ours_ms


def test_the_worst_programs_are_listed_first():
    def row(seed, ms):
        rivals = {OURS: {"ms": ms, "uses_kernel": True}, JAX: {"ms": 1.0}}
        named = {"suite": "cliffs", "name": f"seed {seed}", "description": RECIPES[seed].describe()}
        return named | {"direction": "random", "bytes_moved": None, "rivals": rivals}

    table = report.tables({"rows": [row(0, 1.0), row(1, 4.0), row(2, 2.0)], "copy_bytes_per_second": 1e9})
    assert re.findall(r"seed (\d)", table) == ["1", "2", "0"]
    assert RECIPES[1].describe() in table


def test_seeds_are_chosen_singly_or_in_ranges():
    assert parse_seeds("7,20-22") == [7, 20, 21, 22]
    for text in ("", "-1", "5-3", "1:4"):
        with pytest.raises(argparse.ArgumentTypeError):
            parse_seeds(text)
