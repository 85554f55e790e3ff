"""What the gate says about a challenger. A version's tag stores it, under `gate`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

AT_LEAST, AT_MOST = "at least", "at most"
PASSED, FAILED = "passed", "failed"


@dataclass(frozen=True, kw_only=True)
class Check:
    """One row of the gate's table. The figures are shares, from 0 to 1."""

    check: str
    champion: float | None = None  # its figure on the same pictures, if the check compares the two models
    value: float
    bound: str  # AT_LEAST or AT_MOST
    limit: float
    result: str

    @classmethod
    def of(cls, check: str, value: float, bound: str, limit: float, champion: float | None = None) -> "Check":
        """Hold a value against its limit, as both will be stored."""
        value, limit = round(float(value), 5), round(min(1.0, max(0.0, float(limit))), 5)
        holds = value >= limit if bound == AT_LEAST else value <= limit
        before = None if champion is None else round(float(champion), 5)
        result = PASSED if holds else FAILED
        return cls(check=check, champion=before, value=value, bound=bound, limit=limit, result=result)

    @property
    def room(self) -> float:
        """How far the value is inside its limit. It is negative if the check failed."""
        return self.value - self.limit if self.bound == AT_LEAST else self.limit - self.value

    def __str__(self) -> str:
        if self.champion is None:
            return f"{self.check}: {self.value:.1%}, where the limit is {self.limit:.1%}"
        return f"{self.check}: {self.value:.1%} against {self.champion:.1%}"


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str  # a clause that follows "it is the champion:" or "it was held back, as"
    checks: list[Check] = field(default_factory=list)
    changes: str = ""  # a sentence on how today's data differs from the champion's
    is_suspect: bool = False  # today's data contradicts the champion's
    needs_person: bool = False  # it was held back for more than a near miss, which more data might make up for
    # What the next gate must know, once this model is the champion.
    deficits: dict[str, float] = field(default_factory=dict)  # by measure: how far it is below the best before it
    unsettled: list[dict[str, float]] = field(default_factory=list)  # unfamiliar arrivals: see `data_changes.compare`
    settled: int | None = None  # the source's other usable pictures, in all


def checks_of(gate: Mapping[str, Any]) -> list[Check]:
    """Those of a stored verdict. Versions of earlier releases have none."""
    return [Check(**fields) for fields in gate.get("checks", ())]


def table(checks: Iterable[Check]) -> list[dict[str, str]]:
    """The checks as rows of text."""
    return [
        {
            "Check": check.check[0].upper() + check.check[1:],
            "Champion": "" if check.champion is None else f"{check.champion:.1%}",
            "Value": f"{check.value:.1%}",
            "Limit": f"{check.bound} {check.limit:.1%}",
            "Result": check.result,
        }
        for check in checks
    ]
