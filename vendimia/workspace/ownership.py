"""Which DVC objects are this workspace's, in a cache or a remote that others may use too.

Git's history names nearly all of them. But a clone uploads its objects before it publishes the commits that name them,
and may die in between. So it first leaves a claim on the remote, which the other clones can read in their place.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendimia.layout import Workspace
from vendimia.workspace.git import Git
from vendimia.workspace.objects import MD5, File, Listing, Store, files_below, listing_of, object_name
from vendimia.workspace.registry import TAGS, Registry, dataset_names

CLAIMS = "vendimia-claims-1"  # with its format's number
# The name of a file that only the listing of some workspace's packs, shards, bundle or batch has.
_OUR_NAME = re.compile(r"[0-9a-f]{20}\.zip|[0-9a-f]{20}-[0-9a-f]{8}\.parquet|(.*/)?bundle\.json|[0-9a-f]{64}")


@dataclass(frozen=True)
class Recorded:
    """The MD5s that some commits, or the working tree, record."""

    ours: set[str]  # of the data sets' outputs and feedback
    users: set[str]  # of the user's own stages and DVC data

    def is_our_listing(self, md5: str, listing: Listing, *, in_private_cache: bool) -> bool:
        """Only this workspace writes to a private cache, where a killed run leaves what no commit records."""
        if md5 in self.users:
            return False
        return md5 in self.ours or (in_private_cache and any(map(_OUR_NAME.fullmatch, listing)))


def all_names(workspace: Workspace) -> set[str]:
    """The data sets that have ingested pictures or have versions, whether or not params.yaml still has them.

    A model of the user's own may have tags like a data set's, but with no run's record in them.
    """
    packs = workspace.root.glob(f"data/*/originals/{'[0-9a-f]' * 20}.zip")
    ingested = {pack.parents[1].name for pack in packs}
    tagged = set(dataset_names(Git(workspace.root).refs(TAGS))) - ingested
    versions = {name: Registry(workspace, name).versions for name in tagged}
    return ingested | {name for name in tagged if any(each.body.startswith("{") for each in versions[name])}


def recorded(workspace: Workspace, commits: str = "--all") -> Recorded:
    """Read the lock files and DVC's pointers, as they are now and as these commits changed them."""
    git = Git(workspace.root)

    def text_of(*paths: str) -> str:
        options = commits, "--patch", "--unified=3", "--full-history", "-m", "--no-ext-diff", "--no-color", "--format="
        history = re.sub(r"(?m)^-.*\n", "", git.run("log", *options, "--", *paths))
        return f"{history}\n{git.ask('grep', '--untracked', '--no-color', '-h', '-e', '', '--', *paths) or ''}"

    ours = set(re.findall(MD5, text_of(":(glob)feedback/*/*.dvc")))
    users = set(re.findall(MD5, text_of("*.dvc", "*/dvc.lock", ":(glob,exclude)feedback/*/*.dvc")))
    own_folders = {(folder, name) for name in all_names(workspace) for folder in ("data", "runs", "models")}
    for path, md5 in re.findall(rf"- path: (.*)\n(?:.* hash: md5\n)?.* md5: ({MD5})", text_of("dvc.lock")):
        (ours if tuple(path.split("/")[:2]) in own_folders else users).add(md5)
    return Recorded(ours, users - ours)  # a lock file also has what the user's stages read


def claim(workspace: Workspace, cache: Path, filesystem: Any, remote: str) -> None:
    """Before a push, note on the remote what the unpublished commits record, with each folder's listing.

    The claim is named BASE-HEAD. It concerns the clones that have the published commit BASE, until they have HEAD.
    """
    git = Git(workspace.root)
    if (base := git.commit_of("@{upstream}")) and base != (head := git.commit_of("HEAD")):
        paths = {md5: cache / object_name(md5) for md5 in recorded(workspace, f"{base}..HEAD").ours}
        listings = {
            md5: listing_of(path.read_bytes()) if md5.endswith(".dir") else {}
            for md5, path in paths.items()
            if path.exists()
        }
        File(filesystem, filesystem.join(remote, CLAIMS, f"{base}-{head}")).write(json.dumps(listings).encode())


def claimed(workspace: Workspace, store: Store) -> dict[str, Listing]:
    """What this workspace's clones uploaded for commits that this one lacks. A single file's listing is empty."""
    known, listings = set(Git(workspace.root).run("rev-list", "--all").split()), dict[str, Listing]()
    for file in files_below(store.filesystem, store.filesystem.join(store.root, CLAIMS)):
        base, _, head = store.filesystem.name(file.path).partition("-")
        if base in known and head not in known:
            listings |= json.loads(file.read())
    return listings
