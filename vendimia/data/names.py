"""What users' names for files, splits and classes mean."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from vendimia.data.records import TEST, TRAIN, VAL

UNSURE_FOLDER = "_unsure"
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn", "entrenamiento"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation", "validacion"), VAL),
    **dict.fromkeys(("test", "testing", "tests", "tst", "holdout", "prueba", "pruebas"), TEST),
}
_FILLER = "(?:seg|set|data|dataset|images?|imgs?|pictures|photos|split|folder)*"
_SPLIT_NAME = re.compile(f"{_FILLER}({'|'.join(_SPLIT_WORDS)}){_FILLER}")


def letters(text: str) -> str:
    """Lower-case letters only, without accents."""
    return re.sub("[^a-z]", "", unicodedata.normalize("NFKD", text).lower())


def split_named(name: str) -> str:
    """The split that a folder name or a CSV cell such as `Validation set` stands for, or ''."""
    match = _SPLIT_NAME.fullmatch(letters(name))
    return _SPLIT_WORDS[match[1]] if match else ""


def tidy(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def label_key(label: str) -> str:
    """Equal for spellings of one class. Single letters keep their case, as 'a' and 'A' may be two classes."""
    label = tidy(label)
    return label.casefold() if len(label) > 1 else label


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """The commonest spelling for each `label_key`."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in labels:
        spellings[label_key(label)][tidy(label)] += 1
    return {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
