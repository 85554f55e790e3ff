"""Take the forgotten pictures out of this workspace's objects, in every DVC cache and remote."""

import hashlib
from collections.abc import Mapping, Set
from functools import partial
from pathlib import Path

from dvc.fs import localfs

from vendimia.parallel import ordered_map
from vendimia.workspace import dvc, ownership
from vendimia.workspace.objects import THREADS, File, Listing, Store
from vendimia.workspace.redaction import Finding, Kind, examine, redacted
from vendimia.workspace.sweeping import Sweep, centres_by_head, landmarks_in

# These are always part of a folder. One that no listing names is from a push that was cut short, and is not a user's.
_ALWAYS_LISTED = (Kind.PACK, Kind.SHARD, Kind.CENTRES)


class StoresSweep:
    """The part of a sweep that looks at all the stores together, as one may have the listing that another lacks."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._recorded = sweep, (recorded := ownership.recorded(sweep.workspace))
        self._stores, self._listings = _open_stores(sweep)
        for store in self._stores:
            with sweep.at(store.title):
                claimed = ownership.claimed(sweep.workspace, store)
                recorded.ours.update(claimed)
                self._listings |= {md5: listing for md5, listing in claimed.items() if listing}
        private = {md5 for store in self._stores if store.is_private for md5 in store.md5s}
        self._ours = {
            md5: listing
            for md5, listing in self._listings.items()
            if recorded.is_our_listing(md5, listing, in_private_cache=md5 in private)
        }
        self._names = {md5: name for listing in self._ours.values() for name, md5 in listing.items()}
        self._centres = {
            listing[head]: [listing[name] for name in names]
            for listing in self._ours.values()
            for head, names in centres_by_head(listing).items()
        }
        self._others = {
            store: recorded.users | self._listed_in((store.md5s | recorded.users) - self._ours.keys())
            for store in self._stores
        }
        self._needed = {store: self._listed_in(store.md5s & self._ours.keys()) for store in self._stores}
        self._stand_ins: dict[str, File] = {}  # a redacted copy of each object that has one

    def _listed_in(self, md5s: Set[str]) -> set[str]:
        return {md5 for key in md5s & self._listings.keys() for md5 in self._listings[key].values()}

    def _copies(self, md5: str) -> list[File]:
        """The files in all stores that stand for this object, the cache's first."""
        return [file for store in self._stores for file in (store.object(md5), store.spare(md5)) if file.stamp]

    def _centres_of(self, md5: str) -> list[File]:
        return [copies[0] for copies in map(self._copies, self._centres.get(md5, ())) if copies]

    def erase(self) -> None:
        """Redact each of our objects that holds a forgotten picture, in every store that has it."""
        objects = [(store, md5) for store in self._stores for md5 in sorted(store.md5s - self._listings.keys())]
        found = zip(objects, ordered_map(lambda pair: self._examine(*pair), objects, THREADS), strict=True)
        # Heads need their centres as they were. An object's copies come in a row, so that it is redacted only once.
        made: dict[bytes, bytes] = {}
        for (store, md5), findings in sorted(found, key=lambda each: (each[0][1] not in self._centres, each[0][1])):
            with self._sweep.at(store.title, store.object(md5).path):
                if findings and (finding := findings[0]).kind and finding.holds:
                    self._redact(store, md5, finding.kind, made)
                elif findings:
                    self._keep(store, md5, findings)
        for store in self._stores:  # DVC takes a remote's listing to mean that its files are there, and pushes none
            for md5 in (self._needed[store] - store.md5s) & self._stand_ins.keys() if store.is_remote else ():
                with self._sweep.at(store.title, store.object(md5).path):
                    self._put_stand_in(store, md5, self._stand_ins[md5].read())

    def _examine(self, store: Store, md5: str) -> list[Finding]:
        """The findings on the object and on its spare, as far as they exist. None on what is somebody else's."""
        is_named = md5 in self._names or md5 in self._recorded.ours
        if md5 in self._others[store] and not is_named:
            return []
        may_be_copy = self._names.get(md5) in self._sweep.hashes or (store.is_private and not is_named)
        files = [file for file in (store.object(md5), store.spare(md5)) if file.stamp]
        with self._sweep.at(store.title, files[0].path):
            findings = [self._sweep.examine(file, self._centres_of(md5), may_be_copy=may_be_copy) for file in files]
            is_ours = is_named or store.is_private or findings[0].kind in _ALWAYS_LISTED or store.spare(md5).stamp
            return findings if is_ours else []
        return []

    def _redact(self, store: Store, md5: str, kind: Kind, made: dict[bytes, bytes]) -> None:
        """Each copy is redacted from its own content, which another clone may have cleared of other pictures."""
        file = store.object(md5) if store.object(md5).stamp else store.spare(md5)
        centres = self._centres_of(md5)
        if md5 in self._others[store]:
            self._sweep.left[store.title] += 1
            return
        if (kind is Kind.COPY and not store.is_remote) or (kind is Kind.HEAD and md5 not in self._centres):
            file.remove()  # a remote gets a tombstone instead, so that clones can still fetch the copy's batch
        elif len(centres) < len(self._centres.get(md5, ())):
            return  # it cannot be refitted, or loaded, until a store with the other centres is reached
        else:
            if (data := file.read()) not in made:
                made.clear()
                made[data] = redacted(kind, data, self._sweep.hashes, [each.read() for each in centres])
            self._put_stand_in(store, md5, made[data])
        self._sweep.erased[store.title][kind.value] += 1

    def _put_stand_in(self, store: Store, md5: str, data: bytes) -> None:
        store.spare(md5).write(data)
        store.object(md5).write(data)
        self._protect(store, md5)

    def _protect(self, store: Store, md5: str) -> None:
        self._stand_ins.setdefault(md5, file := store.object(md5))
        if file.is_local:
            dvc.protect(Path(file.path))

    def _keep(self, store: Store, md5: str, findings: list[Finding]) -> None:
        """See to it that a redacted object has its spare, and the other way round."""
        file, spare = store.object(md5), store.spare(md5)
        is_tombstone = findings[0].is_redacted and self._names.get(md5) in self._sweep.hashes
        is_collected = not file.stamp and md5 not in self._needed[store] and md5 not in self._recorded.ours
        if is_tombstone and not store.is_remote:  # or DVC would take it for a copy that the user adds later
            file.remove()
        elif not findings[0].is_redacted or is_collected:
            if spare.stamp:
                spare.remove()
        elif len(findings) < 2 or findings[1].holds:
            self._put_stand_in(store, md5, (file if file.stamp else spare).read())
        else:
            self._protect(store, md5)

    def let_in(self, hashes: Set[str], outputs: Mapping[str, str]) -> None:
        """Make objects whole again, from the workspace or another store, for pictures that are no longer forgotten.

        DVC would not store an object that it seems to have. `outputs` has the present outputs' MD5s, by their paths.
        """
        root, working = self._sweep.workspace.root, dict[str, Path]()
        for path, key in outputs.items():
            working |= {md5: root / path / name for name, md5 in self._listings.get(key, {"": key}).items()}
        lacking = {md5 for store in self._stores if store.is_remote for md5 in self._needed[store] - store.md5s}
        for md5 in sorted(self._stand_ins.keys() | lacking):
            here = [File(localfs, str(working[md5]))] if md5 in working and working[md5].is_file() else []
            whole = next(filter(None, map(partial(self._if_whole, md5, hashes), here + self._copies(md5))), None)
            for store in self._stores if whole else ():
                if whole and (md5 in store.md5s or (store.is_remote and md5 in self._needed[store])):
                    with self._sweep.at(store.title, store.object(md5).path):
                        store.object(md5).write(whole)
                        store.spare(md5).remove()

    def _if_whole(self, md5: str, let_in: Set[str], file: File) -> bytes | None:
        """The file's content, if it is the object itself, with some of the pictures `let_in` and no forgotten one."""
        with self._sweep.at("the workspace", file.path), file.open() as stream:
            landmarks, may_be_copy = landmarks_in(self._centres_of(md5)), self._names.get(md5) in let_in
            if examine(stream, let_in, may_be_copy=may_be_copy, landmarks=landmarks).holds:
                is_clean = not examine(stream, self._sweep.hashes, may_be_copy=False, landmarks=landmarks).holds
                if is_clean and hashlib.md5(data := file.read(), usedforsecurity=False).hexdigest() == md5:
                    return data
        return None


def _open_stores(sweep: Sweep) -> tuple[list[Store], dict[str, Listing]]:
    """The stores that can be reached, caches first and without abandoned drafts; and the listings in any of them."""
    workspace, stores, listings = sweep.workspace, [], dict[str, Listing]()

    def cache(title: str, folder: Path) -> Store:
        is_private = folder.resolve().is_relative_to(workspace.root.resolve())
        return Store(title, localfs, str(folder), is_remote=False, is_private=is_private)

    def remote(title: str, name: str) -> Store:
        return Store(title, *dvc.filesystem(workspace, name=name), is_remote=True, is_private=False)

    openers = {title: partial(cache, title, folder) for title, folder in dvc.caches(workspace).items()}
    openers |= {(title := f"the DVC remote '{name}'"): partial(remote, title, name) for name in dvc.remotes(workspace)}
    for title, open_store in openers.items():
        with sweep.at(title):
            store = open_store()
            sweep.reached.add(title)
            sweep.without_drafts(title, store.files, store.list_files)
            listings |= store.listings(listings)
            stores.append(store)
    return stores, listings
