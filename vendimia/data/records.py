"""The rows that the data stages hand to each other."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vendimia.spilling import Blob

TRAIN, VAL, TEST = SPLITS = ("train", "val", "test")
OK, NO_LABEL, SYSTEM_FILE = "ok", "no label", "system file"
CONFLICT = "conflicting labels"  # the status of copies of one picture that lie in different classes
# Who gave a label. A person's correction outranks the source, which outranks the model.
PERSON, SOURCE, MODEL = LABELLERS = ("person", "source", "model")
SAVED = "saved"  # in place of a labeller, for a picture of a saved evaluation set
SET = "set:"  # and such a picture's split is this and the set's name
HEAP = "heap"  # the split of a few-shot data set's unlabelled pictures
NONE = "none of these"  # the label that a person gives a picture of no class
DRAWN, CHOSEN, SUSPECTED = "drawn", "chosen", "suspected"  # how the queue came to ask for a label
MIN_PER_CLASS = 3  # one for each split


@dataclass(kw_only=True, slots=True)
class SourceFile:
    """One row of the manifest. Each stage fills in what it finds out."""

    file: str
    hash: str = ""
    label: str = ""
    group: str = ""
    split: str = ""
    repeats: int = 0
    status: str = OK
    labelled_by: str = SOURCE
    drawn: bool = False  # the queue drew it at random
    twin: str = ""  # the file on whose account this one was left out
    etag: str = ""  # on S3, tells an unchanged file without a download


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    """What training knows of a picture. It has no file name, so that renaming retrains nothing."""

    hash: str
    label: str
    group: str
    split: str
    repeats: int
    labelled_by: str = SOURCE
    drawn: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Fingerprint:
    hash: str
    problem: str = ""
    dhash: bytes = b""
    thumbnail: "Blob" = b""
    # Release 0.1.0's shards lack these.
    keypoints: "Blob" = b""
    taken: float | None = None
    camera: str | None = None
