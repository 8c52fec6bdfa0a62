"""Programs at the edges of what the seeds draw: calls of microseconds, and hot rows among very many."""

from dataclasses import replace

from benchmarks.cliffs.recipes import Recipe

_BAGS = Recipe(
    seed=0,
    operator="gather_reduce",
    reduce="sum",
    form="last axis",
    gradient=True,
    dtype="float32",
    rows=50_000,
    width=32,
    heads=1,
    lookups=64,
    bag=8,
    skew="uniform",
    weighted=False,
    include_self=True,
    surroundings="scan",
    calls=20,
    donated=False,
)
_UPDATES = replace(_BAGS, operator="scatter", form="rows", gradient=False, rows=5000, width=16, donated=True)
_SEGMENTS = replace(
    _BAGS, operator="segment", form="", gradient=False, skew="zipf", surroundings="alone", calls=1
)

RECIPES = {
    "small_bags_in_scan": _BAGS,
    "tiny_bfloat16_updates": replace(_UPDATES, dtype="bfloat16", lookups=16, calls=60),
    "small_updates": replace(_UPDATES, lookups=512, calls=40),
    "hot_segments": replace(_SEGMENTS, rows=2**15, width=64, lookups=2**13),
    "hot_segments_of_scalars": replace(_SEGMENTS, rows=2**21, width=1, lookups=2**18),
}
