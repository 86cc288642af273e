"""The benchmark's results as Markdown."""

from comparison import Comparison
from contenders import Result
from machine import GIB

HEADING = [
    "Case",
    "Contender",
    "Batch",
    "T",
    "Time, s",
    "Range",
    "Peak, GiB",
    "Speed",
    "Memory",
    "Target",
]
LEFT_ALIGNED = (0, 1, 9)


def markdown(rows: list[list[str]]) -> list[str]:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    left = [index in LEFT_ALIGNED for index in range(len(widths))]
    rule = [
        "-" * (width - 1) + ("-" if flush else ":")
        for width, flush in zip(widths, left, strict=True)
    ]

    def line(row: list[str]) -> str:
        cells = zip(row, widths, left, strict=True)
        return f"| {' | '.join(c.ljust(w) if flush else c.rjust(w) for c, w, flush in cells)} |"

    return [line(rows[0]), line(rule), *map(line, rows[1:])]


def ratios(comparison: Comparison, result: Result) -> list[str]:
    baseline = comparison.baseline
    if baseline is None:
        return ["", ""]
    comparable = comparison.case.scaling or result.peak_batch == baseline.peak_batch
    return [
        f"{comparison.cost(baseline) / comparison.cost(result):.2f}",
        f"{result.peak_bytes / baseline.peak_bytes:.2f}" if comparable else "",
    ]


def row(comparison: Comparison, result: Result) -> list[str]:
    other_batch = f" at batch {result.peak_batch}" if result.peak_batch != result.batch else ""
    spread = f"{min(result.seconds):.3g} to {max(result.seconds):.3g}"
    return [
        comparison.name.replace("|", r"\|"),
        result.name,
        str(result.batch),
        str(result.timesteps),
        f"{result.time:.4g}",
        spread if len(result.seconds) > 1 else "",
        f"{result.peak_bytes / GIB:.2f}{other_batch}",
        *ratios(comparison, result),
        comparison.verdict(result),
    ]


def case_notes(comparison: Comparison) -> list[str]:
    case = comparison.case
    timed = "the whole process, for one epoch" if case.whole_epoch else "a step"
    note = f"{case.model} in {case.precision}, on {comparison.data}; the time is {timed}"
    scores = [f"{r.name} {r.accuracy:.1%}" for r in comparison.results if r.accuracy is not None]
    notes = [note + (f"; test accuracy: {', '.join(scores)}" if scores else "")]
    seen = [f"{r.name} {r.card_bytes / GIB:.2f}" for r in comparison.results if r.card_bytes]
    notes += [f"GiB by nvidia-smi: {', '.join(seen)}"] if seen else []
    notes += [f"{name} FAILED: {reason}" for name, reason in comparison.failures.items()]
    return [f"{comparison.name}: {text}" for text in notes]


def report(setting: list[str], comparisons: list[Comparison]) -> str:
    rows = [row(c, r) for c in comparisons for r in sorted(c.results, key=lambda r: not r.peer)]
    notes = [*setting, *(note for comparison in comparisons for note in case_notes(comparison))]
    notes += dict.fromkeys(f"{r.name}: {r.notes}" for c in comparisons for r in c.peers)
    return "\n".join([*markdown([HEADING, *rows]), "", *(f"- {note}." for note in notes)]) + "\n"
