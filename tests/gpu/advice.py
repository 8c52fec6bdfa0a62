"""From the stages of a validation to whether `backend="auto"` should use each CUDA method."""

import statistics

from tests.gpu.sums import METHODS

_LEAST_MEAN_GAIN, _WORST_LOSS = 1.05, 0.9
SANITIZERS = ("memcheck", "racecheck", "synccheck")


def on_each_method(stages):
    return {method: _verdict(method, stages) for method in METHODS}


def _verdict(method, stages):
    def verdict(wins, reason, **more):
        return {"wins": wins, "reason": reason, **more}

    if (outcome := stages.get(method, {}).get("outcome")) != "passed":
        return verdict(False, "its checks failed" if outcome == "failed" else "its checks did not run")
    # A workload that failed did not say which method it used, so it counts against all.
    failed = [
        name
        for name, stage in stages.items()
        if stage["outcome"] == "failed" and (name in SANITIZERS or name.startswith("gradient:"))
    ]
    if failed:
        return verdict(False, f"it is in doubt, since these failed: {', '.join(failed)}")
    gains = {
        name: stage["gain_over_xla"]
        for name, stage in stages.items()
        if stage.get("method") == method and not stage["left_to_xla_because"]
    }
    if not gains:
        return verdict(False, "it is right, but no workload that auto would give it was timed")
    mean, worst = statistics.geometric_mean(gains.values()), min(gains.values())
    wins = mean >= _LEAST_MEAN_GAIN and worst >= _WORST_LOSS
    reason = (
        f"it is right, and {mean:.2f} times as fast as XLA on {len(gains)} workloads, {worst:.2f} at worst"
    )
    return verdict(wins, reason, gains=gains)
