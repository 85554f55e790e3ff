"""The stage that finds copies, and photos of one subject."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia import storage
from vendimia.cache_keys import key_of
from vendimia.data import spark
from vendimia.data.hints import Picture, pictures_of
from vendimia.data.links import find_links
from vendimia.data.records import SourceFile
from vendimia.data.shards import Pictures, images_in, read_fingerprints
from vendimia.features.cache import ArrayCache
from vendimia.features.extraction import Features
from vendimia.images.matching import Match, match
from vendimia.models.engine import Engine
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import chunks, ordered_map
from vendimia.stage_table import GRAPH
from vendimia.stages import Context
from vendimia.tables import read_rows, write_rows

SHARDS_PER_JOB = 64  # their features pass through Spark's driver together
SPARK_FROM = 200  # pictures; fewer are done here, sooner than Spark's workers load the network


def group(context: Context) -> None:
    paths, settings, links = context.paths, context.dataset.split, []
    if settings.by == "group" and settings.near_copies:
        shards = Pictures.at(paths.shards)
        pictures = pictures_of(read_rows(paths.files, SourceFile), read_fingerprints(shards.shards, keypoints=True))
        if context.dataset.is_few_shot:  # or a label would take its picture away from its unlabelled group mates
            pictures = [replace(picture, label="") for picture in pictures]
        features = _features(context, shards, pictures) if context.params.groups_by_network(context.name) else None
        links = find_links(pictures, features, partial(_verify, context.workspace.cache))
    write_rows(paths.links, links)


def _verify(cache: Path, pairs: list[tuple[Picture, Picture]]) -> list[Match | None]:
    """Each pair is matched once for all runs. A match is cached as its fields, and no match as an empty array."""
    matches = ArrayCache(cache / "matches" / f"{key_of('links')}.sqlite")
    keys, stored = [f"{first.hash}-{second.hash}" for first, second in pairs], matches.stored()
    missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in stored}
    found = ordered_map(lambda pair: match(pair[0].keypoints, pair[1].keypoints), missing.values())
    matches.add(zip(missing, (np.array(astuple(each) if each else (), float) for each in found), strict=True))
    return [
        Match(**{field.name: field.type(value) for field, value in zip(fields(Match), row, strict=True)})  # type: ignore[operator]
        if len(row)
        else None
        for row in matches.read(keys)
    ]


def _features(context: Context, shards: Pictures, pictures: Sequence[Picture]) -> NDArray:
    """Shape (N, D), from the cache that training reads."""
    network = context.call(GRAPH)
    spec = BackboneSpec.model_validate(network["spec"] | {"rendering": shards.rendering})
    files = {name: Path(path).read_bytes() for name, path in network["files"].items()}
    features = Features(Engine(spec, files.__getitem__), shards, context.workspace.cache, "Finding groups")
    views, cache = [(picture.hash, 0) for picture in pictures], features.cached.cache
    missing, stored = defaultdict(list), cache.stored()
    for content, _ in views:
        if content not in stored:
            missing[context.paths.shards / shards.shard(content)].append(content)
    if sum(map(len, missing.values())) >= SPARK_FROM:
        compute = context.params.compute
        staging = spark.staging(compute, context.workspace.root, context.dataset.source)
        for part in chunks(missing, SHARDS_PER_JOB):
            places = {shard: storage.join(staging, shard.name) if staging else str(shard) for shard in part}
            for shard in part if staging else ():
                storage.copy_once(str(shard), places[shard])
            jobs = [(places[shard], missing[shard]) for shard in part]
            session = spark.session(compute, context.workspace.state)
            for rows in spark.run_tasks(session, partial(_on_executor, spec, files), jobs, features.title):
                cache.add(rows)
            for shard in part if staging else ():
                storage.delete(places[shard])
    return np.array(list(features.of(views)))


def _on_executor(
    spec: BackboneSpec, files: Mapping[str, bytes], job: tuple[str, list[str]]
) -> list[tuple[str, NDArray]]:
    engine, (shard, contents) = Engine(spec, files.__getitem__), job
    images = images_in(storage.read(shard), contents, spec.rendering)
    return [(content, engine.run_trunk(spec.pixels(image))) for content, image in zip(contents, images, strict=True)]
