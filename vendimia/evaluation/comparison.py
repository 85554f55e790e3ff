"""Score a challenger and the champion on the same pictures, for the gate."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vendimia.config.schema import Dataset
from vendimia.data.names import label_key, tidy
from vendimia.data.records import VAL, Example
from vendimia.data.shards import Pictures
from vendimia.evaluation.gate import Answers, Verdict, decide
from vendimia.features.extraction import Features
from vendimia.models.classifier import Classifier
from vendimia.parallel import chunks


def compare(
    champion: Classifier,
    challenger: Classifier,
    examples: Sequence[Example],
    pictures: Pictures,
    cache: Path,
    dataset: Dataset,
    title: str,
) -> Verdict:
    """`examples` and `pictures` are the challenger's. Validation groups that the champion trained on are left out."""
    # The ledger sees to it that there are none, unless the user moved pictures, or two clones split them at once.
    was_trained_on = champion.bundle.trained_on(example.hash for example in examples)
    seen = {example.group for example, hit in zip(examples, was_trained_on, strict=True) if hit}
    fair = [example for example in examples if example.split == VAL and example.group not in seen]
    names = {label_key(label): label for label in challenger.classes}
    renamed = {label_key(before): names.get(label_key(after), tidy(after)) for before, after in dataset.rename.items()}
    before = _answers(champion, Features(champion.engine, pictures, cache, title), fair, renamed | names)
    now = _answers(challenger, Features(challenger.engine, pictures, cache, title), fair, {})
    return decide([example.label for example in fair], before, now, dataset.gate)


def _answers(model: Classifier, features: Features, examples: Sequence[Example], names: Mapping[str, str]) -> Answers:
    """`names` gives today's name for each of the model's classes; several may have become one."""
    today = {label: names.get(label_key(label), label) for label in model.classes}
    rows = []
    for chunk in chunks(features.of([(example.hash, 0) for example in examples], keep=model.bundle.is_frozen), 64):
        for prediction in model.decide(chunk):
            rows.append(dict.fromkeys(today.values(), 0.0))
            for label, probability in prediction.probabilities.items():
                rows[-1][today[label]] += probability
    return Answers(sorted(set(today.values())), rows)
