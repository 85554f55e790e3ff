"""The figures of `make bench`, as Markdown tables and a plot."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from vendimia.report.leaderboard import duration
from vendimia.report.plots import GREY, WINE

Results = dict[str, Any]
PEERS = {"autogluon": "AutoGluon", "plain": "Plain loop"}
OURS = {"quick": "quick", "budget": "--budget 5m", "default": "default", "best": "best"}
DATASETS = ("grape", "logos")


def _runs(results: Results, dataset: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, title in (PEERS | OURS).items():
        if f"{dataset}-{key}" in results:
            yield title, results[f"{dataset}-{key}"]["run"]


def _ratios(results: Results) -> dict[str, Callable[[], str]]:
    def seconds(contest: str, part: str = "run") -> float:
        return results[contest][part]["seconds"]

    def beside_autogluon(contest: str) -> Callable[[], str]:
        return lambda: f"{seconds(contest) / seconds(contest.partition('-')[0] + '-autogluon'):.2f}"

    def of_cold(part: str) -> str:
        return (
            f"{seconds('grape-default', part) / seconds('grape-default'):.1%} ({seconds('grape-default', part):.1f} s)"
        )

    def uploads() -> str:
        sent, whole = (results["grape-default"]["grown"][key] for key in ("uploaded_bytes", "data_bytes"))
        return f"{sent / whole:.1%} ({sent / 1e6:.1f} of {whole / 1e6:.1f} MB)"

    def predicting() -> str:
        ours, theirs = (results[contest]["predict"] for contest in ("grape-quick", "grape-autogluon"))
        rate, other = (each["pictures"] / each["seconds"] for each in (ours, theirs))
        loaded = theirs["pictures"] / theirs["seconds_after_loading"]
        return f"{rate / other:.1f} ({rate:.0f} to {other:.0f}; {loaded:.0f} without its start-up)"

    def scaled(key: str, unit: str) -> str:
        large, small = (results["scaling"][part][key] for part in ("large", "small"))
        return f"{large / small:.2f} ({large:,.0f} to {small:,.0f} {unit})"

    return {
        "`quick` on grape, times AutoGluon's time": beside_autogluon("grape-quick"),
        "`default` on grape, times AutoGluon's time": beside_autogluon("grape-default"),
        "`default` on logos, times AutoGluon's time": beside_autogluon("logos-default"),
        "Nothing changed, share of the cold `default` run": lambda: of_cold("unchanged"),
        "1% new pictures, share of the cold run": lambda: of_cold("grown"),
        "1% new pictures, uploads as a share of the data": uploads,
        "`predict`, times AutoGluon's pictures a second": predicting,
        "40,000 pictures against 4,000, time": lambda: scaled("seconds", "s"),
        "40,000 pictures against 4,000, peak memory": lambda: scaled("peak_megabytes", "MB"),
    }


def tables(results: Results) -> str:
    lines = ["| Data set | Run | Winner | Test accuracy | Time | Peak memory |", "| --- " * 6 + "|"]
    for dataset in DATASETS:
        for title, run in _runs(results, dataset):
            cells = (f"{run['accuracy']:.2%}", duration(run["seconds"]), f"{run['peak_megabytes'] / 1000:.1f} GB")
            name = title if title in PEERS.values() else f"`{title}`"
            lines.append(f"| {' | '.join((dataset.capitalize(), name, run.get('winner', ''), *cells))} |")
    lines += ["", "| Ratio | Measured |", "| --- | --- |"]
    for title, ratio in _ratios(results).items():
        with contextlib.suppress(KeyError):  # one of its contests has not run
            lines.append(f"| {title} | {ratio()} |")
    return "\n".join(lines)


def plot(results: Results, target: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, 2), DATASETS, strict=True):
        for number, (title, run) in enumerate(_runs(results, dataset)):
            place, is_peer = (run["seconds"] / 60, run["accuracy"]), title in PEERS.values()
            axes.plot(*place, "s" if is_peer else "o", color=GREY if is_peer else WINE)
            axes.annotate(title, place, (0, 7 if number % 2 == 0 else -14), textcoords="offset points", ha="center")
        axes.set(title=dataset.capitalize(), xlabel="Whole command, minutes", ylabel="Test accuracy", xscale="log")
        axes.set_xticks(ticks := (1, 2, 5, 10, 20, 60), map(str, ticks))
        axes.set_xlim(0.5, 70)
        axes.margins(y=0.15)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_yticks([tick for tick in axes.get_yticks() if axes.get_ylim()[0] <= tick <= 1.0001])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e4df")
    figure.savefig(target, dpi=110)
