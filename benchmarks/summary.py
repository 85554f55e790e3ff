"""The figures of `make bench`, as Markdown tables and a plot."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import StatisticsError, median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from vendimia.report.leaderboard import duration
from vendimia.report.plots import GREY, WINE

Results = dict[str, Any]
PEERS = {"autogluon": "AutoGluon"}
OURS = {"quick": "quick", "default": "default", "best": "best"}
DATASETS = ("grape", "logos", "tomato")


def _runs(results: Results, dataset: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, title in (PEERS | OURS).items():
        if f"{dataset}-{key}" in results:
            yield title, results[f"{dataset}-{key}"]["run"]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    return [*lines, ""] if len(lines) > 2 else []


def _cost(figures: dict[str, Any]) -> str:
    seconds, memory = figures["seconds"], figures.get("peak_megabytes", 0)
    return (f"{seconds:.1f}s" if seconds < 60 else duration(seconds)) + f", {memory / 1000:.1f} GB" * (memory >= 950)


def _ratios(results: Results, dataset: str) -> dict[str, Callable[[], str]]:
    def seconds(contest: str, part: str = "run") -> float:
        return results[f"{dataset}-{contest}"][part]["seconds"]

    def nights(kind: str, key: str = "seconds") -> list[float]:
        parts = results[f"{dataset}-default"].items()
        return sorted(figures[key] for part, figures in parts if part.startswith(kind))

    def of_cold(kind: str) -> str:
        times = nights(kind)
        return f"{median(times) / seconds('default'):.1%} ({median(times):.1f} s; {times[0]:.1f} to {times[-1]:.1f})"

    def predicting() -> str:
        ours, theirs = (results[f"{dataset}-{contest}"]["predict"] for contest in ("quick", "autogluon"))
        rate, other = (each["pictures"] / each["seconds"] for each in (ours, theirs))
        return f"{rate / other:.1f} ({rate:.0f} to {other:.0f})"

    return {
        "Cold `quick`, times its bare forward passes": lambda: f"{seconds('quick') / seconds('quick', 'forward'):.1f}",
        "Cold `quick`, times AutoGluon's time": lambda: f"{seconds('quick') / seconds('autogluon'):.3f}",
        "Cold `default`, times AutoGluon's time": lambda: f"{seconds('default') / seconds('autogluon'):.2f}",
        "`predict`, times AutoGluon's pictures a second": predicting,
        "1% new pictures, share of a cold `default`": lambda: of_cold("night"),
        "The same in a fresh clone with an empty cache": lambda: of_cold("clone"),
        "Nothing changed": lambda: of_cold("unchanged"),
        "Uploaded for 1% new pictures": lambda: f"{median(nights('night', 'uploaded_bytes')) / 1e6:.1f} MB",
    }


def _or_blank(cell: Callable[[], str]) -> str:
    with contextlib.suppress(KeyError, StatisticsError):  # its contest has not run, or not on this data set
        return cell()
    return ""


def _side_by_side(results: Results, prefix: str, title: str) -> list[str]:
    columns = {name: figures for name, figures in results.items() if name.startswith(prefix)}
    parts = next(iter(columns.values()), {})
    return _table([title, *columns], ([part, *(_cost(each[part]) for each in columns.values())] for part in parts))


def tables(results: Results) -> str:
    runs = [(dataset, title, run) for dataset in DATASETS for title, run in _runs(results, dataset)]
    lines = _table(
        ["Data set", "Run", "Winner", "Test accuracy", "Time, peak memory"],
        ([name, title, run.get("winner", ""), f"{run['accuracy']:.1%}", _cost(run)] for name, title, run in runs),
    )
    ratios = [_ratios(results, dataset) for dataset in DATASETS]
    lines += _table(["Ratio", *DATASETS], ([key, *(_or_blank(each[key]) for each in ratios)] for key in ratios[0]))
    for prefix, title in (("cluster", "Features"), ("scaling", "Pictures"), ("rows", "Stage"), ("commands", "Command")):
        lines += _side_by_side(results, prefix, title)
    choices = results.get("choices", {}).items()
    lines += _table(
        ["Choice", "Data set", "Without", "With"],
        ([title, each["source"], f"{each['without']:.1%}", f"{each['with']:.1%}"] for title, each in choices),
    )
    for name, parts in results.items():
        lines += [f"{name}: {line}" for line in parts.get("printed", {}).get("lines", [])]
        for part, figures in parts.items() if name.startswith(("rows", "commands", "study")) else ():
            wanted = {key: figures[key] for key in ("val", "test", "accuracy", "report_bytes") if key in figures}
            lines += [f"{name}, {part}: {wanted}"] * bool(wanted)
    return "\n".join(lines)


def plot(results: Results, target: Path) -> None:
    figure = Figure((12, 3.6), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, len(DATASETS)), DATASETS, strict=True):
        for number, (title, run) in enumerate(_runs(results, dataset)):
            place, is_peer = (run["seconds"] / 60, run["accuracy"]), title in PEERS.values()
            axes.plot(*place, "s" if is_peer else "o", color=GREY if is_peer else WINE)
            axes.annotate(title, place, (0, 7 if number % 2 == 0 else -14), textcoords="offset points", ha="center")
        axes.set(title=dataset.capitalize(), xlabel="Whole command, minutes", ylabel="Test accuracy", xscale="log")
        axes.set_xticks(ticks := (0.2, 0.5, 1, 2, 5, 10), map(str, ticks))
        axes.set_xlim(0.12, 16)
        axes.margins(y=0.15)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_yticks([tick for tick in axes.get_yticks() if axes.get_ylim()[0] <= tick <= 1.0001])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e4df")
    figure.savefig(target, dpi=110)
