"""Heads that are fitted to made-up embeddings."""

from collections import Counter

import numpy as np

from vendimia.config.schema import Balance, Candidate
from vendimia.data.balance import targets
from vendimia.data.records import Example
from vendimia.spilling import DiskArray
from vendimia.training.fitting import Embedded, fit_heads
from vendimia.training.recipes import Job
from vendimia.training.regression import Points


def points(embeddings, codes, groups=None, weights=1.0, prior=None):
    groups = np.arange(len(codes)) if groups is None else groups
    prior = np.empty((len(codes), 0)) if prior is None else prior
    return Points(embeddings.astype(np.float32), prior, codes, groups, weights * np.ones(len(codes)))


def fit(embeddings, codes, groups=None, *, pooled=None, **options):
    """All the pictures train, oversampled as by default."""
    sizes, groups = Counter(codes.tolist()), range(len(codes)) if groups is None else groups
    repeats = {code: round(size / sizes[code]) for code, size in targets(sizes, Balance()).items()}
    examples = [
        Example(hash=str(row), label=f"{code:03}", group=str(group), split="train", repeats=repeats.get(code, 1))
        for row, (code, group) in enumerate(zip(codes.tolist(), groups, strict=True))
    ]
    unused = dict.fromkeys(("title", "seed", "filters", "pictures", "start", "cache"))
    width, stored = embeddings.shape[1], DiskArray(None, [embeddings.astype(np.float32)])
    embedded = Embedded(
        embeddings=stored, widths=[width], pooled=[pooled or width], dense=None, dense_logits=DiskArray(), names=None
    )
    return fit_heads(Job(candidate=Candidate(architecture="none"), examples=examples, **unused), embedded, **options)
