"""The stage that finds copies, and photos of one subject."""

from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from vendimia.cache_keys import key_of
from vendimia.caching import mark_portable
from vendimia.data.hints import Picture, pictures_of
from vendimia.data.links import find_links, verify_here
from vendimia.data.records import SourceFile
from vendimia.data.shards import Pictures, read_fingerprints
from vendimia.features.cache import ArrayCache
from vendimia.features.extraction import Features
from vendimia.images.matching import Match
from vendimia.models.engine import Engine
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import chunks, ordered_map
from vendimia.spilling import DiskArray, Rows
from vendimia.stage_table import GRAPH
from vendimia.stages import Context
from vendimia.tables import read_rows, write_rows


def group(context: Context) -> None:
    paths, settings, links = context.paths, context.dataset.split, []
    if settings.by == "group" and settings.near_copies:
        shards, cache = Pictures.at(paths.shards), context.workspace.cache
        prints = read_fingerprints(shards.shards, whole=True, scratch=cache)
        pictures = pictures_of(read_rows(paths.files, SourceFile), prints)
        del prints
        if context.dataset.is_few_shot:  # or a label would take its picture away from its unlabelled group mates
            pictures = [replace(picture, label="") for picture in pictures]
        features = _features(context, shards, pictures) if context.params.grouping_fit(context.name) else None
        links = find_links(pictures, features, partial(_verify, cache), cache)
    write_rows(paths.links, links)


def _verify(cache: Path, pairs: list[tuple[Picture, Picture]]) -> list[Match | None]:
    """Each pair is matched once for all runs. A match is cached as its fields, and no match as an empty array."""
    matches = ArrayCache(cache / "matches" / f"{key_of('links')}.sqlite")
    mark_portable(matches.path)
    absent = matches.missing(keys := [f"{first.hash}-{second.hash}" for first, second in pairs])
    missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key in absent}
    found = chain.from_iterable(ordered_map(verify_here, chunks(missing.values(), 32)))
    matches.add(zip(missing, (np.array(astuple(each) if each else (), float) for each in found), strict=True))
    return [
        Match(**{field.name: field.type(value) for field, value in zip(fields(Match), row, strict=True)})  # type: ignore[operator]
        if len(row)
        else None
        for row in matches.read(keys)
    ]


def _features(context: Context, shards: Pictures, pictures: Sequence[Picture]) -> Rows:
    """Shape (N, D), from the cache that training reads."""
    network, cache = context.call(GRAPH), context.workspace.cache
    spec = BackboneSpec.model_validate(network["spec"] | {"rendering": shards.rendering})
    files, cluster = {name: Path(path) for name, path in network["files"].items()}, context.cluster
    engine = Engine(spec, lambda name: files[name].read_bytes())
    offload = partial(cluster.fill, spec, files, shards) if cluster else None
    features = Features(engine, shards, cache, "Finding groups", offload=offload, exact=False)
    return DiskArray(cache, map(np.array, chunks(features.of([(picture.hash, 0) for picture in pictures]), 1024)))
