"""How a source was read, for the user to check before any work."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from vendimia.config.schema import Dataset
from vendimia.data.names import is_document, listed, named_classes
from vendimia.data.records import OK, SOURCE, SPLITS, SYSTEM_FILE
from vendimia.data.sources import Source


@dataclass(frozen=True, kw_only=True)
class Overview:
    layout: str
    classes: dict[str, int]
    splits: dict[str, int]  # the pictures whose split the source gives
    left_out: dict[str, int]  # the pictures that are not used, by reason
    examples: dict[str, str]  # one for each reason
    unlabelled: int | None = None  # the pictures of a few-shot data set that wait for a label

    @classmethod
    def of(cls, source: Source, dataset: Dataset) -> Self:
        rows = [each.row for each in source.found if each.row.labelled_by == SOURCE and each.row.status != SYSTEM_FILE]
        used = [row for row in rows if row.status == OK and not is_document(row.file)]
        others = [row for row in rows if row.status != OK and not is_document(row.file)]
        splits = Counter(row.split for row in used if dataset.split.by == "group")
        classes = Counter(dict.fromkeys(named_classes(dataset), 0))
        classes.update(row.label for row in used)
        unlabelled = classes.pop("", 0)
        return cls(
            layout=source.layout,
            unlabelled=unlabelled if dataset.is_few_shot else None,
            classes=dict(sorted(classes.items())),
            splits={split: splits[split] for split in SPLITS if splits[split]},
            left_out=dict(Counter(row.status for row in others).most_common()),
            examples={row.status: row.file for row in reversed(others)},
        )

    def lines(self, name: str) -> list[str]:
        total = sum(self.classes.values())
        if self.splits.keys() <= {SPLITS[0]}:
            split = "Vendimia draws the split"
        else:
            split = f"The split is yours ({', '.join(f'{count:,} {each}' for each, count in self.splits.items())})"
            lacking = [each for each in SPLITS[1:] if each not in self.splits]
            split += f", and Vendimia draws {lacking[0]}" if lacking else ""
            split += f"; it places the other {rest:,}" if (rest := total - sum(self.splits.values())) else ""
        counts = listed([f"{label} ({count:,})" for label, count in self.classes.items()], 20)
        reasons = ", ".join(
            f"{count:,} {reason} (such as {self.examples[reason]})" for reason, count in self.left_out.items()
        )
        how, what = (
            f"read from {self.layout}. {split}",
            f"{total:,} pictures in {len(self.classes):,} classes: {counts}",
        )
        if self.unlabelled is not None:
            how = f"read from {self.layout}"
            what = what if total else f"{len(self.classes):,} classes: {listed(list(self.classes), 20)}"
            what = f"{self.unlabelled:,} pictures without a label in the source, and {what}"
        return [f"{name}: {how}.", f"{name}: {what}." + (f" Left out: {reasons}." if reasons else "")]
