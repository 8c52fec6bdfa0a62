"""Some of the steps on an automatic mesh: the examples or edges are split, and all else is replicated."""

from dataclasses import replace

from benchmarks.steps import edges, programs

_SPLIT = {
    "dlrm": ("bags", "numbers", "signs"),
    "word2vec": ("word_ids", "context_ids"),
    "hash_grid": ("points", "targets"),
    "warp": ("maps", "flow", "targets"),
    "moe": ("tokens", "targets"),
    "gcn": ("senders", "receivers", "norms"),
    "gat": ("senders", "receivers"),
    "mpnn": ("senders", "receivers"),
    "pairs": ("senders", "receivers"),
}
PROGRAMS = {
    f"{name}_on_two_devices": replace((programs.PROGRAMS | edges.PROGRAMS)[name], split=split)
    for name, split in _SPLIT.items()
}
