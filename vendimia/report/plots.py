"""Line charts, as SVG. Tables and bars are HTML, so that they reflow and class names stay text."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

WINE, GREY = "#7b2346", "#9a9590"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 10, "font.family": "sans-serif"}


def _axes(label: str, title: str, width: float = 4.4) -> Any:
    axes = Figure((width, 2.7), layout="constrained").subplots()
    axes.set(xlabel=label, title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8e4df")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return axes


def _address(axes: Any) -> str:
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def curve(points: Sequence[dict[str, Any]], measure: str) -> str:
    with rc_context(_STYLE):
        axes = _axes("Step", measure.capitalize())
        for split, style in (("train", {"color": GREY, "lw": 1}), ("val", {"color": WINE, "marker": "o"})):
            chosen = [point for point in points if point["split"] == split]
            label = "training" if split == "train" else "validation"
            axes.plot([point["step"] for point in chosen], [point[measure] for point in chosen], label=label, **style)
        if measure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _address(axes)


def history(versions: Sequence[tuple[int, float, bool]]) -> str:
    """From each version's number, its test accuracy, and whether it was ever champion."""
    with rc_context(_STYLE):
        axes = _axes("Version", "Test accuracy", 5.6)
        styles = {"champion": {"color": WINE, "marker": "o"}, "not promoted": {"color": GREY, "marker": "x", "ls": ""}}
        for label, style in styles.items():
            if chosen := [(number, score) for number, score, won in versions if won == (label == "champion")]:
                axes.plot(*zip(*chosen, strict=True), label=label, **style)
        axes.set_xlim(versions[0][0] - 0.5, versions[-1][0] + 0.5)
        axes.set_ylim(top=min(1.005, axes.get_ylim()[1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 1))
        return _address(axes)
