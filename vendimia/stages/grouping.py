"""The stage that finds copies, and photos of one subject."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import astuple, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vendimia.cache_keys import key_of
from vendimia.caching import mark_portable
from vendimia.data.hints import Picture, pictures_of
from vendimia.data.links import find_links, verify_here
from vendimia.data.records import SourceFile
from vendimia.data.shards import read_fingerprints
from vendimia.features.cache import ArrayCache
from vendimia.images.matching import Match
from vendimia.parallel import chunks
from vendimia.spilling import DiskArray, Rows
from vendimia.stage_table import FEATURES
from vendimia.stages import Context
from vendimia.tables import read_rows, write_rows


def group(context: Context) -> None:
    paths, links = context.paths, []
    if context.dataset.split.searches:
        cache = context.workspace.cache
        filled = context.start(FEATURES) if context.params.groups_with_network(context.name) else None
        prints = read_fingerprints(paths.shards.glob("*.parquet"), whole=True, scratch=cache)
        pictures = pictures_of(read_rows(paths.files, SourceFile), prints)
        del prints
        if context.dataset.is_few_shot:  # or a label would take its picture away from its unlabelled group mates
            pictures = [replace(picture, label="") for picture in pictures]
        embed = partial(_features, filled, cache) if filled else None
        links = find_links(pictures, embed, partial(_verify, cache, filled), cache)
        if filled:  # also where no hint needed them, or the worker would outlast the stage
            filled.result()
    write_rows(paths.links, links)


def _verify(cache: Path, filled: Future[Any] | None, pairs: list[tuple[Picture, Picture]]) -> list[Match | None]:
    """Each pair is matched once for all runs. A match is cached as its fields, and no match as an empty array."""
    if filled and filled.done():
        filled.result()  # a failure need not wait for all the matching
    matches = ArrayCache(cache / "matches" / f"{key_of('links')}.sqlite")
    mark_portable(matches.path)
    absent = matches.missing(keys := [f"{first.hash}-{second.hash}" for first, second in pairs])
    missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key in absent}
    found = verify_here(list(missing.values()))
    matches.add(zip(missing, (np.array(astuple(each) if each else (), float) for each in found), strict=True))
    return [
        Match(**{field.name: field.type(value) for field, value in zip(fields(Match), row, strict=True)})  # type: ignore[operator]
        if len(row)
        else None
        for row in matches.read(keys)
    ]


def _features(filled: Future[Any], scratch: Path, hashes: Sequence[str]) -> Rows:
    """Shape (N, D), from the cache that training reads."""
    path, suffixes = filled.result()
    return DiskArray(scratch, map(np.array, chunks(ArrayCache(Path(path)).read(hashes, suffixes), 1024)))
