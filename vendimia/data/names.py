"""What users' names for files, columns, splits and classes mean."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from vendimia.config.schema import Dataset
from vendimia.data.records import NONE, TEST, TRAIN, VAL

UNSURE_FOLDER, DECISIONS = "_unsure", "decisions.csv"  # what `sort` puts beside the classes' folders
_NONE_WORDS = ("none", "none of these", "none of them", "none of the above", "_none", "no class", "other")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn", "trainval", "entrenamiento"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation", "validacion"), VAL),
    **dict.fromkeys(("test", "testing", "tests", "tst", "holdout", "prueba", "pruebas"), TEST),
}
_FILLER = "(?:seg|set|data|dataset|images?|imgs?|pictures|photos|split|folder|public|private|list|labels?)*"
_SPLIT_NAME = re.compile(f"{_FILLER}({'|'.join(_SPLIT_WORDS)}){_FILLER}")
_PICTURE = re.compile(r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|gif|bmp|dib|tiff?|hei[cf]|hif|avif|p[bgnpf]m)$", re.IGNORECASE)
_DOCUMENT = re.compile(
    r"(\.(txt|md|rst|[ct]sv|(nd)?jsonl?|xml|ya?ml|toml|ini|cfg|log|html?|pdf|docx?|xlsx?|ods|parquet|db|py|ipynb|sh|mat"
    r"|np[yz]|pkl|pth?|h5|onnx|tfrec(ord)?|zip|gz|tar|7z|rar|mp4|avi|mov)|(^|/)(readme|licen[cs]e|copying))$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

# Headings as `letters` gives them, in order of preference. A table may use others.
FILE_COLUMNS = (
    *("file", "filepath", "filepaths", "imagepath", "path", "filename", "image", "imagename", "picture", "photo"),
    *("fname", "imageid", "img"),
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "classes", "category", "target", "choice", "tags")
GROUP_COLUMNS = ("group", "groupid")
SPLIT_COLUMNS = ("split", "subset", "partition")
BOOKKEEPING_COLUMNS = (
    *("fold", "kfold", "width", "height", "date", "notes", "note", "comment", "comments"),
    *("annotationid", "annotator", "agreement", "createdat", "updatedat", "leadtime"),
)
KNOWN_COLUMNS = {*FILE_COLUMNS, *LABEL_COLUMNS, *GROUP_COLUMNS, *SPLIT_COLUMNS, "id"}


def is_picture(name: str) -> bool:
    return bool(_PICTURE.search(name[-6:]))


def is_document(name: str) -> bool:
    """Whether the name says that it is no picture. One without an extension may be either."""
    return bool(_DOCUMENT.search(name[-12:]))


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def letters(text: str) -> str:
    """Lower-case letters only, without accents."""
    return re.sub("[^a-z]", "", unicodedata.normalize("NFKD", text).lower())


@lru_cache(maxsize=4096)
def split_named(name: str) -> str:
    """The split that a folder name or a CSV cell such as `Validation set` stands for, or ''."""
    match = _SPLIT_NAME.fullmatch(letters(name))
    return _SPLIT_WORDS[match[1]] if match else ""


@lru_cache(maxsize=4096)
def split_within(name: str) -> str:
    """Like `split_named`, also where the split is one word of the name, as in `cars_test` or `trainLabels.csv`."""
    splits = set(map(split_named, _WORD.findall(name))) - {""}
    return split_named(name) or (splits.pop() if len(splits) == 1 else "")


@lru_cache(maxsize=4096)
def split_of_path(path: str) -> str:
    """The split that the last part to name one names."""
    return next(filter(None, map(split_within, reversed(path.split("/")))), "")


def tidy(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """Equal for spellings of one class. Single letters keep their case, as 'a' and 'A' may be two classes."""
    label = tidy(label)
    return label.casefold() if len(label) > 1 else label


def none_spellings(classes: Iterable[str]) -> dict[str, str]:
    """The label for each word that people use for a picture of no class: `none of these`, as these classes spell it."""
    return dict.fromkeys(_NONE_WORDS, next((each for each in classes if label_key(each) == NONE), NONE))


def named_classes(dataset: Dataset) -> dict[str, str]:
    """The description of each class in the setting `classes`, under the name that `rename` gives it."""
    renamed = {label_key(old): new for old, new in dataset.rename.items()}
    named = {tidy(renamed.get(label_key(name), name)): description for name, description in dataset.classes.items()}
    return {name: description for name, description in named.items() if label_key(name) != NONE}


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """The commonest spelling for each `label_key`."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in labels:
        spellings[label_key(label)][tidy(label)] += 1
    return {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
