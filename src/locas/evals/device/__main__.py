"""Tests a device against the CPU, benchmarks it, and writes one report. It needs no network."""

import argparse
import os
import sys
from pathlib import Path

from locas.errors import LocasError
from locas.evals.device.jobs import JOBS, Settings
from locas.evals.device.report import render
from locas.evals.device.runner import Outcome, run_jobs


def main() -> int:
    """Returns 0 if each job passed or was skipped, 1 if one didn't, and 2 for a bad option."""
    # argparse, since the command must start where only torch and transformers are installed.
    parser = argparse.ArgumentParser("python -m locas.evals.device", description=__doc__)
    add = parser.add_argument
    add("--device", help="cpu, cuda, cuda:N or mps. Default: the best one.")
    add("--model", help="To benchmark. Default: random:qwen3-1.7b, or random:tiny on a CPU.")
    add("--dtype", choices=["float32", "bfloat16"], help="To benchmark. Default: the faster.")
    add("--only", action="append", choices=JOBS, metavar="JOB", help=f"Of {', '.join(JOBS)}.")
    add("--limit", type=_seconds, default=540, help="Seconds for the whole run. Default: 540.")
    add("--measure", type=_seconds, default=5, help="Seconds for each benchmark. Default: 5.")
    add("--out", type=Path, default=Path("device-report.md"), help="Default: device-report.md.")
    given = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    settings = Settings(given.device, given.model, given.dtype, given.measure)
    names = [name for name in JOBS if name in (given.only or JOBS)]
    outcomes: dict[str, Outcome] = {}
    try:
        given.out.touch()
        for name, outcome in run_jobs(names, settings, given.limit):
            outcomes[name] = outcome
            print(f"{name}: {outcome.status} ({outcome.seconds:.0f} s)", file=sys.stderr)
            given.out.write_text(render(outcomes), "utf-8")  # so that a killed run leaves a report
    except (LocasError, OSError) as error:
        parser.error(str(error))
    print(render(outcomes))
    return int(any(each.status not in ("ok", "skipped") for each in outcomes.values()))


def _seconds(text: str) -> float:
    if not 0 < (value := float(text) if text.replace(".", "", 1).isdecimal() else 0) <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, up to a day")
    return value


if __name__ == "__main__":
    sys.exit(main())
