"""Validates the CUDA kernels on this machine's GPU, and says which methods `backend="auto"` should use.

Run `python -m tests.gpu.validate` in a checkout. It needs JAX with CUDA and chex, and no network.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu import advice, checks
from tests.gpu.advice import SANITIZERS

ROOT = Path(__file__).parents[2]
_MOST_SECONDS_FOR_A_STAGE = 120
_FEWEST_SECONDS_FOR_A_STAGE = 5


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        "python -m tests.gpu.validate",
        description=__doc__,
        epilog=f"The stages, in order: {' '.join(checks.STAGES)}.",
    )
    parser.add_argument("stages", nargs="*", help="only these stages (default: all)")
    parser.add_argument("--emulator", action="store_true", help="rehearse on the CPU, at tiny sizes")
    parser.add_argument("--seconds", type=float, default=570, help="start nothing past this (default: 570)")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.json"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - set(checks.STAGES):
        parser.error(f"no stage is named {', '.join(sorted(unknown))}; --help lists them")
    if not arguments.seconds > 0:
        parser.error("--seconds must be above 0")
    return arguments


def run_stage(name, folder, seconds, emulator):
    """Each has its own process, since a fault on a GPU spoils every later call, and may abort or hang."""
    findings = folder / f"{name}.json"
    command = [sys.executable, "-m", checks.__name__, name, findings, *["emulator"] * emulator]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Leaves memory for PyTorch.
    }
    if name in SANITIZERS and not emulator:
        if shutil.which("compute-sanitizer") is None:
            return {"outcome": "skipped", "reason": "compute-sanitizer is not on the path"}
        # XLA probes the driver with calls that are meant to fail, and its pool would hide a stray access.
        command[:0] = ["compute-sanitizer", f"--tool={name}", "--report-api-errors=no", "--error-exitcode=1"]
        environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    status, output = _run(command, environment, seconds)
    if status == 0:
        return {"outcome": "passed", **json.loads(findings.read_text())}
    if name in SANITIZERS and "Device not supported" in output:
        return {"outcome": "skipped", "reason": "compute-sanitizer does not work with this GPU or driver"}
    if status is None and seconds < _MOST_SECONDS_FOR_A_STAGE:
        return {"outcome": "skipped", "reason": "the time ran out"}
    reason = f"it did not end in {seconds:.0f} s" if status is None else f"exit status {status}"
    lines = output.strip().splitlines()
    return {"outcome": "failed", "reason": ": ".join([reason, *lines[-1:]]), "output": lines[-60:]}


def _run(command, environment, seconds):
    """The exit status, which is None after `seconds`, and the output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
            return process.returncode, output
        except subprocess.TimeoutExpired as stopped:
            return None, (stopped.output or b"").decode(errors="replace")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def write_results(stages, arguments):
    methods = advice.on_each_method(stages)
    winners = [method for method, verdict in methods.items() if verdict["wins"]]
    results = {
        "device": "emulator" if arguments.emulator else "gpu",
        "switch_on": [] if arguments.emulator else winners,
        "methods": methods,
        "stages": stages,
    }
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main(argv=None):
    arguments = parse_arguments(argv)
    deadline = time.monotonic() + arguments.seconds
    needed = ["machine"] if arguments.emulator else ["machine", "build"]
    names = [name for name in checks.STAGES if not arguments.stages or name in (*needed, *arguments.stages)]
    stages = {name: {"outcome": "skipped", "reason": "it was not reached"} for name in names}
    write_results(stages, arguments)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            start = time.monotonic()
            seconds = min(deadline - start, _MOST_SECONDS_FOR_A_STAGE)
            if seconds < _FEWEST_SECONDS_FOR_A_STAGE:
                break
            stage = run_stage(name, Path(folder), seconds, arguments.emulator)
            stages[name] = stage | {"seconds": round(time.monotonic() - start, 1)}
            note = stage.get("reason") or stage.get("summary", "")
            print(f"{name:30} {stage['outcome']:8}{stages[name]['seconds']:4.0f} s  {note}", flush=True)
            write_results(stages, arguments)
            if name == "machine" and stage["outcome"] != "passed":
                break

    results = write_results(stages, arguments)
    if unreached := [name for name, stage in stages.items() if "seconds" not in stage]:
        print(f"Not reached: {' '.join(unreached)}")
    for method, verdict in results["methods"].items():
        print(f"{method}: {verdict['reason']}")
    if arguments.emulator:
        print("This was a rehearsal: its timings mean nothing, and it switches nothing on.")
    else:
        print(f"Methods for PASSED_ON_A_GPU in jgather/_backends/cuda: {results['switch_on'] or 'none'}")
    print(f"Wrote {arguments.output}")
    outcomes = {stage["outcome"] for stage in stages.values()}
    return int("failed" in outcomes or "passed" not in outcomes)


if __name__ == "__main__":
    sys.exit(main())
