"""The stage that finds copies, and photos of one subject."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import astuple, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vendimia.cache_keys import key_of
from vendimia.caching import mark_portable
from vendimia.data.hints import Picture, pictures_of
from vendimia.data.links import EDITED_COPY, NEAR_COPY, RESAVED, Link, find_links, verify_here
from vendimia.data.records import SAVED, SourceFile
from vendimia.data.resaving import is_same
from vendimia.data.shards import Pictures, read_fingerprints
from vendimia.features.cache import ArrayCache
from vendimia.images.matching import Match
from vendimia.listing import visible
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
        prints = read_fingerprints(visible(paths.shards, "*.parquet"), whole=True, scratch=cache)
        rows = read_rows(paths.files, SourceFile)
        own = pictures_of((row for row in rows if row.labelled_by != SAVED), prints)
        labels = {picture.hash: picture.label for picture in own}
        saved = pictures_of((row for row in rows if row.hash not in labels), prints)
        del prints, rows
        if context.dataset.is_few_shot:  # or a label would take its picture away from its unlabelled group mates
            own, saved = ([replace(picture, label="") for picture in some] for some in (own, saved))
        embed = partial(_features, filled, cache) if filled else None
        search = partial(find_links, embed=embed, verify=partial(_verify, cache, filled), scratch=cache)
        links = _with_resaved(search(own), labels, paths.shards)
        # Apart, as each picture bears on the search for the others' links, and a saved set must not bear on training.
        if saved:
            links += [e for e in search(own + saved, known=labels.keys()) if not {e.first, e.second} <= labels.keys()]
        if filled:  # also where no hint needed them, or the worker would outlast the stage
            filled.result()
    write_rows(paths.links, links)


def _with_resaved(links: Sequence[Link], labels: Mapping[str, str], shards: Path) -> list[Link]:
    """Mark the copies that have different labels although they are one picture, saved again."""
    pictures = functools.cache(partial(Pictures.at, shards))

    def is_resaved(link: Link) -> bool:
        is_copy = link.kind in (NEAR_COPY, EDITED_COPY)
        has_two_labels = len({labels[link.first], labels[link.second]} - {""}) == 2
        return is_copy and has_two_labels and is_same(pictures()[link.first], pictures()[link.second])

    return [replace(link, kind=RESAVED) if is_resaved(link) else link for link in links]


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
