"""The tables of `locas bench`, for the terminal and the report."""

from collections.abc import Callable, Iterator

from locas.evals.options import EQUAL, SHIPPED
from locas.evals.report.tables import Result, Table, figure, ranged

_COLUMNS = {  # header: key, format and unit
    "Perplexity": ("perplexity", ".3f", ""),
    "Gain": ("gain", ".4f", ""),
    "Afterwards": ("gain_afterwards", ".4f", ""),
    "Seconds": ("seconds", ".1f", ""),
    "vs stock": ("time_over_stock", ".2f", "x"),
    "Parameters": ("parameters", ",", ""),
    "Peak RAM": ("peak_ram_gb", ".2f", " GB"),
}
_ARITHMETIC_NOTES = {
    SHIPPED: "As they ship, Locas and Temp-LoRA each choose a dtype and a route for products.",
    EQUAL: "The -equal rows share one dtype, and the stock route, which is torch's own products.",
}
_SPEEDS = {"prompt": "Prompt", "one_client": "One client", "eight_clients": "Eight clients"}


def tables(result: Result) -> Iterator[Table]:
    if "workloads" in result:
        yield _generation_table(result)
        yield _chat_table(result["chat"])
    elif "gflops" in result:
        yield _roofline_table(result)
    else:
        yield _methods_table(result)
        if result.get("arithmetics"):  # a result from an earlier release has no such key
            yield _ratios_table(result)


def _methods_table(result: Result) -> Table:
    rate, recomputed = result["lora_learning_rate"], result["recomputed_perplexity"]
    return Table(
        f"{result['tokens']:,} tokens read, the first {result['timed_tokens']:,} timed, "
        f"and {result['tokens_afterwards']:,} scored afterwards",
        ["Method", *_COLUMNS],
        [
            [
                row["method"],
                *(figure(row[key] or None, *style) for key, *style in _COLUMNS.values()),
            ]
            for row in result["rows"]
        ],
        "Gain is ln(perplexity with learning off / with it on)."
        + (
            f"\nStock transformers, recomputing the window, gives {recomputed:.3f}."
            if recomputed
            else ""
        )
        + (f"\nTemp-LoRA's learning rate is {rate:g}." if rate else ""),
    )


def _ratios_table(result: Result) -> Table:
    columns: dict[str, Callable[[Result], str]] = {
        "Dtype": lambda row: row["dtype"],
        "Route": lambda row: row["route"],
        "Float32 passes": lambda row: ranged(row["passes"], ".2f"),
        "Speed / Temp-LoRA's": lambda row: ranged(row["speed_over_lora"], ".2f", "x"),
        "Gain / Temp-LoRA's": lambda row: figure(row["gain_over_lora"], ".2f", "x"),
    }
    notes = [_ARITHMETIC_NOTES[arithmetic] for arithmetic in result["arithmetics"]]
    if reused := result["reused_runs"]:
        notes.append(f"Runs kept from an earlier command: {reused}. --fresh times them again.")
    title = f"Ratios: the median and range of {_rounds(result)}" if result["repeats"] else "Ratios"
    return Table.of_methods(title, result["rows"], columns, "\n".join(notes))


def _roofline_table(result: Result) -> Table:
    return Table(
        f"{result['gflops']:,.0f} GFLOP/s in one large matrix product",
        ["Work", "Tokens", "GFLOP needed", "Seconds at the limit", "Seconds taken", "Share"],
        [
            [
                row["work"],
                f"{row['tokens']:,}",
                f"{row['gflop']:,.0f}",
                f"{row['gflop'] / result['gflops']:.2f}",
                f"{row['seconds']:.2f}",
                f"{row['share']:.0%}",
            ]
            for row in result["rows"]
        ],
        figure(result["peak_ram_gb"], ".2f", " GB of RAM at the peak."),
    )


def _generation_table(result: Result) -> Table:
    def line(name: str, row: Result, style: str, speed_unit: str, ram_unit: str) -> list[str]:
        speeds = (ranged(row[key], style, speed_unit) for key in _SPEEDS)
        return [name, *speeds, figure(row["peak_ram_gb"], ".2f", ram_unit)]

    lines = [line(f"{r['method']}, {r['dtype']}", r, ",.1f", "", " GB") for r in result["rows"]]
    if result["ratios"]:
        lines.append(line("locas / llama.cpp", result["ratios"], ".2f", "x", "x"))
    memory, baseline, work = result["memory"], result["llama_cpp"], result["workloads"]
    return Table(
        f"Tokens a second: the median and range of {_rounds(result)}",
        ["Engine", *_SPEEDS.values(), "Peak RAM"],
        lines,
        f"The prompt has {work['prompt']['prompt_tokens']} tokens. Each client gets "
        f"{work['one_client']['reply_tokens']} tokens, timed from the first, after a prompt of "
        f"{work['one_client']['prompt_tokens']}.\n"
        f"Locas uses {memory['name'] or 'a new memory'}, which has read {memory['tokens']:,} tokens"
        f"{' and been studied' if memory['studied'] else ''}.\n"
        + (
            f"llama.cpp was left out. {baseline['problem']}"
            if baseline["problem"]
            else f"llama.cpp runs the backbone with no memory. Its {baseline['build']}."
        ),
    )


def _chat_table(chat: Result) -> Table:
    first, *_, last = chat["turns"]
    lines = [
        [
            str(turn["turn"]),
            ranged(turn["prompt_tokens"], ",.0f"),
            ranged(turn["first_token_seconds"], ".3f", " s"),
        ]
        for turn in (first, last)
    ]
    return Table(
        "A chat with Locas",
        ["Turn", "Prompt tokens", "First token"],
        [*lines, [f"{last['turn']} / 1", "", ranged(chat["last_over_first"], ".2f", "x")]],
        f"Each turn adds a message of {chat['message_tokens']} tokens and a reply of "
        f"{chat['reply_tokens']}, and sends the whole chat again.",
    )


def _rounds(result: Result) -> str:
    return "1 round" if result["repeats"] == 1 else f"{result['repeats']} rounds"
