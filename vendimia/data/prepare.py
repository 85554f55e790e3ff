"""Turn packs of originals into shards, on Spark if they are many. The driver handles only their paths."""

from pathlib import Path
from typing import Any

from vendimia import storage
from vendimia.cache_keys import version_of
from vendimia.data.ingest import PACK_FILES, pack_contents
from vendimia.data.shards import is_redacted, shard_contents, shard_of, subset_of
from vendimia.data.spark import Site, run_tasks
from vendimia.files import remove
from vendimia.listing import visible


def prepare(originals: Path, shards: Path, site: Site) -> None:
    """Write the shards that are missing."""
    code = version_of("shards")[:8]
    wanted = {shards / f"{pack.stem}-{code}.parquet": pack for pack in visible(originals, "*.zip")}
    shards.mkdir(parents=True, exist_ok=True)
    for shard in wanted:
        if shard.exists() and is_redacted(shard):
            remove(shard)
    missing = {shard: pack for shard, pack in wanted.items() if not shard.exists()}
    _reuse_rows(missing, [shard for shard in visible(shards, f"*-{code}.parquet") if shard not in wanted])
    jobs = [(pack, shard) for shard, pack in missing.items() if not shard.exists()]
    new = sum(len(pack_contents(pack)) for pack, _ in jobs)
    session = site.session() if jobs and site.repays(new, PACK_FILES * (len(wanted) - len(jobs))) else None
    if session and site.staging:
        _through_staging(jobs, session, site.staging)
    elif jobs:
        run_tasks(
            session, _write_shard, [(str(pack), str(shard)) for pack, shard in jobs], "Preparing packs of pictures"
        )
    for path in set(shards.iterdir()) - set(wanted):
        remove(path)


def _reuse_rows(missing: dict[Path, Path], outdated: list[Path]) -> None:
    """A pack that only lost pictures gets the other rows of its old shard, so that none is decoded again."""
    holders = {content: shard for shard in outdated for content in shard_contents(shard)}
    for shard, pack in missing.items() if holders else ():
        contents = pack_contents(pack)
        old, *others = {holders.get(content) for content in contents}
        if old and not others:
            storage.write(str(shard), subset_of([old], contents))


def _write_shard(job: tuple[str, str]) -> None:
    pack, shard = job
    storage.write(shard, shard_of(storage.read(pack)))


def _through_staging(missing: list[tuple[Path, Path]], spark: Any, staging: str) -> None:
    jobs = [(storage.join(staging, pack.name), storage.join(staging, shard.name)) for pack, shard in missing]
    for (pack, _), (staged_pack, _) in zip(missing, jobs, strict=True):
        storage.copy_once(str(pack), staged_pack)
    run_tasks(spark, _write_shard, jobs, "Preparing packs of pictures")
    for (_, shard), (staged_pack, staged_shard) in zip(missing, jobs, strict=True):
        storage.copy(staged_shard, str(shard))
        storage.delete(staged_pack)
        storage.delete(staged_shard)
