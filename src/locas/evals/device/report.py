"""The device's report, in Markdown."""

from collections.abc import Iterator, Mapping, Sequence

from locas.evals.device.jobs import JOBS, SETUP
from locas.evals.device.runner import Outcome


def render(outcomes: Mapping[str, Outcome]) -> str:
    facts = outcomes[SETUP].figures | {
        "Run time": f"{sum(o.seconds for o in outcomes.values()):.0f} s"
    }
    lines = ["# Locas device report", "", *(f"- {name}: {fact}" for name, fact in facts.items())]
    lines += _table(
        ["Test against float32 on the CPU", "Result", "Error (allowed)"], list(_tests(outcomes))
    )
    lines += _table(
        ["Benchmark", "Result", "Rate", "Time over a stock pass's", "Memory"],
        list(_benchmarks(outcomes)),
    )
    for name, outcome in outcomes.items():
        if note := outcome.note.strip():
            lines += ["", f"`{name}`: " + (f"\n```\n{note}\n```" if "\n" in note else note)]
    return "\n".join(lines) + "\n"


def _tests(outcomes: Mapping[str, Outcome]) -> Iterator[list[str]]:
    for name, outcome in outcomes.items():
        if name.startswith("test-"):
            errors = outcome.figures.get("errors", {}).items()
            cells = (f"{dtype} {error:.1e} ({allowed:g})" for dtype, (error, allowed) in errors)
            yield [JOBS[name], outcome.status, ", ".join(cells)]


def _benchmarks(outcomes: Mapping[str, Outcome]) -> Iterator[list[str]]:
    stock = outcomes["bench-stock-pass"].figures if "bench-stock-pass" in outcomes else {}
    for name, outcome in outcomes.items():
        if not name.startswith("bench-"):
            continue
        cells = ["", "", ""]
        if own := outcome.figures:
            comparable = stock and own["unit"] == stock["unit"]
            ratio = f"{stock['rate'] / own['rate']:.2f}" if comparable else ""
            cells = [f"{own['rate']:,.1f} {own['unit']}/s", ratio, own["memory"]]
        yield [JOBS[name], outcome.status, *cells]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return ["", *lines] if rows else []
