"""The classes' names as a zero-shot classifier on a backbone's features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.data.records import NONE
from vendimia.errors import TransientError, UserError, causes, describe, is_disk_full
from vendimia.features.extraction import cache_of
from vendimia.files import digest, file_hash
from vendimia.models.head import Names, unit
from vendimia.models.spec import OPEN_CLIP, OPEN_CLIP_FILE, VOCABULARY
from vendimia.training.recipes import Job

TOKENIZER = "tokenizer.json"
ANYTHING = "a photo."  # stands for `none of these`
SCALE = 112.7  # SigLIP 2's own, from cosines to logits
# A name must beat ANYTHING by this share of what names usually beat it by in the heap, within these logits.
MARGIN, MARGIN_LIMITS = 0.5, (2.0, 5.0)
# ANYTHING has a handicap of so many logits, and lies at least CLEAR_LEAD behind the names on the heap's best pictures:
# some of a heap is of its classes, so if none seems to be, the names are poor.
HANDICAP, CLEAR_LEAD = 3.0, 9.0


def zero_shot(job: Job, heap: NDArray) -> Names:
    """The job's classes as a classifier. `heap` has some pictures' pooled embeddings, (N, P)."""
    classes, is_none = job.task.classes, np.array([label == NONE for label in job.task.classes])
    if not _has_text_tower(job):
        progress.say(f"{job.title} has no text tower, so it learns from labels alone.")
        return Names(np.zeros((heap.shape[1], len(classes)), np.float32), np.zeros(len(classes), np.float32))
    parts = ((" ".join(label.replace("_", " ").split()), (job.names or {}).get(label)) for label in classes)
    phrases = [ANYTHING if name == NONE else ", ".join(filter(None, (name, more))) for name, more in parts]
    logits = unit(heap) @ (vectors := SCALE * _embedded(job, phrases).T)
    leads = logits[:, ~is_none].max(1) - logits[:, is_none].max(1)
    bias = min(-HANDICAP, np.quantile(leads, 0.99, method="higher") - CLEAR_LEAD)
    margin = np.clip(MARGIN * np.quantile(leads[leads > bias], 0.75), *MARGIN_LIMITS) - bias
    return Names(vectors, is_none * round(bias, 2), margin=is_none * round(margin, 2))


def _own_file(job: Job) -> Path | None:
    return job.root / Path(job.candidate.weights).expanduser() if job.candidate.weights else None


def _has_text_tower(job: Job) -> bool:
    if job.candidate.pooling not in ("own", "layers") or not job.candidate.pretrained:
        return False
    if not (file := _own_file(job)):
        return job.candidate.architecture in OPEN_CLIP
    if file.suffix != ".safetensors":
        return False
    with safe_open(file, "np") as stored:
        return VOCABULARY in stored.keys()  # noqa: SIM118


def _embedded(job: Job, phrases: Sequence[str]) -> NDArray:
    """Cached, so that a run without new names needs neither the text tower nor the network."""
    file = _own_file(job)
    key = digest("text", file_hash(file) if file else job.candidate.architecture, key_of("weights"))
    cache = cache_of(key, job.cache)
    if missing := sorted(cache.missing(phrases)):
        from vendimia.models import text

        if file and not file.with_name(TOKENIZER).is_file():
            raise UserError(f"The classes' names need {TOKENIZER} beside {file}.")
        files = (file, file.with_name(TOKENIZER)) if file else _download(OPEN_CLIP[job.candidate.architecture])
        cache.add(zip(missing, text.embed(missing, *files), strict=True))
    return np.array(list(cache.read(phrases)))


def _download(repository: str) -> tuple[Path, Path]:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, OPEN_CLIP_FILE)), Path(hf_hub_download(repository, TOKENIZER))
    except Exception as error:
        if is_disk_full(error):
            raise
        raise TransientError(
            f"The text tower of {repository} could not be downloaded ({describe(causes(error)[-1])[:120]}): check the "
            f"network, or set 'weights' to a local {OPEN_CLIP_FILE} with {TOKENIZER} beside it."
        ) from None
