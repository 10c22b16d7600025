import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from locas.evals.device import agreement, speed
from locas.evals.device.jobs import JOBS, Settings
from locas.evals.device.runner import run_job

CPU = Settings("cpu", None, "float32", 0.01)
# What a machine with only torch, transformers and psutil lacks.
ABSENT = ["chardet", "dateparser", "peft", "platformdirs", "sentencex", "snowballstemmer"]
SLOWEST = ["test-calibration", "test-compiled-reading", "bench-compiled-reading"]


def command(*arguments):
    """Run the command with no network, no downloaded model, and none of the `ABSENT` packages."""
    Path("hub").mkdir(exist_ok=True)
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": "hub"}
    environment["PYTHONPATH"] = os.pathsep.join([str(tiny.ROOT / "src"), str(Path.cwd())])
    return subprocess.run(
        [sys.executable, "-m", "locas.evals.device", "--device", "cpu", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_offline_it_runs_every_job_that_has_its_packages_and_writes_one_report():
    names = [name for name in JOBS if name not in SLOWEST]
    options = ["--measure", "0.01", "--dtype", "float32", "--limit", "3000"]
    done = command(*options, *(f"--only={name}" for name in names))
    assert done.returncode == 0, done.stdout + done.stderr
    report = Path("device-report.md").read_text()
    assert done.stdout.strip() == report.strip()
    assert report.count("| ok |") == len(names) - 1
    assert "| Temp-LoRA | skipped |" in report
    assert "The package peft is not installed." in report
    assert not list(Path("hub").iterdir())


def test_it_stops_at_its_limit_and_still_reports():
    done = command("--limit", "0.05")
    assert done.returncode == 1
    assert Path("device-report.md").read_text().count("| out of time |") == len(JOBS)


@pytest.mark.parametrize(
    ("option", "said"),
    [("--limit=nan", "not a number of seconds"), ("--out=no/report.md", "No such file")],
)
def test_a_bad_option_is_refused(option, said):
    done = command(option)
    assert done.returncode == 2
    assert said in done.stderr


def test_a_device_that_is_absent_is_refused():
    outcome = run_job("setup", Settings("cuda:99", None, None, 1))
    assert (outcome.status, "not available" in outcome.note) == ("refused", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generation", "batched-generation", "shared-prefix"])
def test_generation_that_ignores_the_memory_differs_in_each_dtype(name, monkeypatch):
    monkeypatch.setattr(agreement, "_copy_on", lambda *_: None)
    outcome = run_job(f"test-{name}", CPU)
    assert outcome.status == "differs"
    assert all(error > allowed for error, allowed in outcome.figures["errors"].values())


def test_an_error_of_the_device_is_reported_with_its_cause(monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(speed, "_reset_memory", broken)
    outcome = run_job("bench-reading", CPU)
    assert (outcome.status, "illegal memory access" in outcome.note) == ("failed", True)
