"""Made-up validation results."""

from vendimia.evaluation.metrics import Outcome


def outcomes(wrong=(), count=1000, per_group=1, confidence=1.0):
    return [
        Outcome(
            hash=str(n),
            group=str(n // per_group),
            split="val",
            label="ab"[n % 2],
            predicted="ab"[(n + (n in wrong)) % 2],
            confidence=confidence,
        )
        for n in range(count)
    ]


def answers(labels, guesses, **fields):
    return [
        Outcome(
            **{"hash": str(n), "group": str(n), "split": "val", "label": str(label), "predicted": str(guess), **fields}
        )
        for n, (label, guess) in enumerate(zip(labels, guesses, strict=True))
    ]
