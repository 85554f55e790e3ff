"""The classes' names as a zero-shot classifier on a backbone's features."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.errors import TransientError, UserError, causes, describe, is_disk_full
from vendimia.features.extraction import cache_of
from vendimia.files import digest, file_hash
from vendimia.models.head import NAME_BIAS, NAMES, unit
from vendimia.models.spec import OPEN_CLIP, OPEN_CLIP_FILE, VOCABULARY
from vendimia.training.recipes import Job

TOKENIZER = "tokenizer.json"
ANYTHING = "a photo."  # stands for none of the classes
SCALE = 112.7  # SigLIP 2's own, from cosines to logits
# A name must beat ANYTHING by this share of what names usually beat it by in the heap, and by MIN_BAR logits.
BAR, MIN_BAR = 0.5, 2.0


def zero_shot(job: Job, root: Path, classes: Mapping[str, str], heap: NDArray) -> dict[str, NDArray]:
    """The tensors for `name_scores`. `classes` has each one's description, and `heap` (N, D) some embeddings."""
    phrases = [
        ", ".join(filter(None, (" ".join(name.replace("_", " ").split()), more))) for name, more in classes.items()
    ]
    vectors, bias = np.zeros((heap.shape[1], len(classes) + 1), np.float32), np.zeros(len(classes) + 1, np.float32)
    if not _has_text_tower(job, root):
        progress.say(f"{job.title} has no text tower, so it learns from labels alone.")
        return {NAMES: vectors, NAME_BIAS: bias}
    vectors = SCALE * _embedded(job, root, [*phrases, ANYTHING]).T
    logits = unit(heap) @ vectors
    bias[-1] = round(max(MIN_BAR, BAR * float(np.quantile(logits[:, :-1].max(1) - logits[:, -1], 0.75))), 2)
    return {NAMES: vectors, NAME_BIAS: bias}


def _own_file(job: Job, root: Path) -> Path | None:
    return root / Path(job.candidate.weights).expanduser() if job.candidate.weights else None


def _has_text_tower(job: Job, root: Path) -> bool:
    if job.candidate.pooling != "own" or not job.candidate.pretrained:
        return False
    if not (file := _own_file(job, root)):
        return job.candidate.architecture in OPEN_CLIP
    if file.suffix != ".safetensors":
        return False
    with safe_open(file, "np") as stored:
        return VOCABULARY in stored.keys()  # noqa: SIM118


def _embedded(job: Job, root: Path, phrases: Sequence[str]) -> NDArray:
    """Cached, so that a run without new names needs neither the text tower nor the network."""
    file = _own_file(job, root)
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
