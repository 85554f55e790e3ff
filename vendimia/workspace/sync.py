"""Synchronise the clones of a workspace.

Before a run: fetch, merge, and take the remote's tags. After it: `dvc push`, then one atomic Git push of the
branch and the tags. Git is pushed only where a DVC remote is set, so no tag ever names data that
others cannot get, and a plain clone of somebody's repository never pushes to it.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from vendimia import progress
from vendimia.errors import TransientError, UserError
from vendimia.layout import Workspace
from vendimia.workspace import clones, dvc, merging, renumbering
from vendimia.workspace.git import Git, GitError
from vendimia.workspace.guard import writing
from vendimia.workspace.registry import TAG, TAGS, Registry, dataset_names
from vendimia.workspace.setup import commit

_THEIR_TAGS = "refs/vendimia/remote-tags"
# A ref for each tag object that the remote ever had, so that a tag deleted there is not pushed again.
_PUBLISHED = "refs/vendimia/published"
# For each DVC remote, the last commit whose data it has. Release 0.1.0 kept this in `pushed`, and could be wrong.
_PUSHED = "refs/vendimia/uploaded"
PUSH_ATTEMPTS = 5
HOOK_SECONDS = 600  # how long a push may be silent if the user's hook runs first


@dataclass(frozen=True)
class _Upstream:
    remote: str
    branch: str  # here
    target: str  # there

    @property
    def tracking(self) -> str:
        return f"refs/remotes/{self.remote}/{self.target.removeprefix('refs/heads/')}"


def _upstream(workspace: Workspace, git: Git) -> _Upstream | None:
    if not (remote := git.usual_remote()) or not dvc.remote(workspace):
        return None
    branch = git.ask("symbolic-ref", "--short", "HEAD")
    if branch is None:
        raise UserError("This workspace is on no branch, so its results could not be shared: `git switch` to one.")
    return _Upstream(remote, branch, git.ask("config", f"branch.{branch}.merge") or f"refs/heads/{branch}")


class _Tags:
    """A snapshot of the registry's tags, from one Git command. Each dictionary maps a name to its object."""

    def __init__(self, git: Git) -> None:
        folders: dict[str, dict[str, str]] = defaultdict(dict)
        for ref, target in git.refs("refs").items():
            folder, _, name = f"refs/{ref}".rpartition("/")
            if folder == _PUBLISHED or TAG.fullmatch(name):
                folders[folder][name] = target
        self.ours, self.theirs, self.published = folders[TAGS], folders[_THEIR_TAGS], folders[_PUBLISHED]
        shared = {*self.published, *self.theirs.values()}
        self.unpublished = {tag: target for tag, target in self.ours.items() if target not in shared}


def _fetch(workspace: Workspace, git: Git, upstream: _Upstream) -> None:
    refspecs = (f"+refs/heads/*:refs/remotes/{upstream.remote}/*", f"+{TAGS}/*:{_THEIR_TAGS}/*")
    with writing(workspace):
        tags = _Tags(git)
        git.update_refs(_PUBLISHED, {target: target for target in tags.theirs.values() if target not in tags.published})
        try:
            git.run("fetch", "--no-tags", "--prune", "--no-write-fetch-head", upstream.remote, *refspecs)
        except GitError as error:
            raise TransientError(f"Could not fetch from the Git remote '{upstream.remote}' ({error}).") from None
        clones.mark_completed(git)  # the tags are taken next, which a reader must not forestall
        tags = _Tags(git)
        if not tags.theirs:  # a new remote, or one that lost its registry: it gets everything
            git.update_refs(_PUBLISHED, dict.fromkeys(tags.published))
        elif tags.unpublished:
            git.update_refs(_PUBLISHED, {each: each for each in _cloned(workspace, git, upstream, tags.unpublished)})


def _cloned(workspace: Workspace, git: Git, upstream: _Upstream, unpublished: dict[str, str]) -> list[str]:
    """The tags that a plain `git clone` or `git pull` brought, and that the remote has lost since."""
    made_here, cloned = set(_made_here(git)), []
    for name in dataset_names(unpublished):
        registry = Registry(workspace, name)
        versions = (each for each in registry.versions if each.identity and registry.tag_of(each) in unpublished)
        commits = {
            v.commit for v in versions if v.commit not in made_here and git.is_ancestor(v.commit, upstream.tracking)
        }
        cloned += [
            unpublished[tag] for tag, each in registry.tags().items() if each.commit in commits and tag in unpublished
        ]
    return cloned


def _made_here(git: Git) -> list[str]:
    return (git.ask("reflog", "--format=%H", "--grep-reflog=^commit", "HEAD") or "").split()


def check_not_deleted(workspace: Workspace, tag: str) -> None:
    """A champion that only this clone still has would leave every other clone without one."""
    git = Git(workspace.root)
    if _upstream(workspace, git) and tag not in (tags := _Tags(git)).theirs | tags.unpublished:
        raise UserError(f"{tag} was deleted from the Git remote: promote a version that other clones have too.")


def pull(workspace: Workspace) -> None:
    git = Git(workspace.root)
    if upstream := (workspace.root / ".git").exists() and _upstream(workspace, git):
        if clones.may_lack_tags(git):
            clones.complete(git)
        _catch_up(workspace, git, upstream)
        try:
            _gate_waiting(workspace, git)
        except (UserError, TransientError) as error:  # a `promote` may be about to fix that
            progress.say(f"A renumbered version still waits for the gate: {error}")


def _gate_waiting(workspace: Workspace, git: Git) -> _Tags:
    """Returns the tags as they are afterwards."""
    tags = _Tags(git)
    for name in dataset_names(tags.unpublished):
        renumbering.gate_waiting(workspace, name, tags.unpublished)
    return _Tags(git) if tags.unpublished else tags


def _catch_up(workspace: Workspace, git: Git, upstream: _Upstream) -> bool:
    """Merge what other clones published. Returns whether there was anything."""
    _fetch(workspace, git, upstream)
    theirs = git.commit_of(upstream.tracking)
    if theirs and git.ask("config", f"branch.{upstream.branch}.merge") is None:  # for the user's own `git pull`
        with writing(workspace):
            git.ask("branch", "--set-upstream-to", upstream.tracking)
    is_behind = bool(theirs) and not git.is_ancestor(upstream.tracking, "HEAD")
    if is_behind:
        _merge_branch(workspace, git, upstream)
    return _take_tags(workspace, git) or is_behind


def _merge_branch(workspace: Workspace, git: Git, upstream: _Upstream) -> None:
    """Keeps the user's staged and unstaged changes, with which `git merge` would refuse to run."""
    pull = f"git pull --no-rebase {upstream.remote} {upstream.branch}"
    base, target = git.ask("merge-base", "HEAD", upstream.tracking), upstream.tracking
    if base is None:
        raise UserError(f"This workspace and '{upstream.remote}' have no commit in common: check the remote's address.")
    commit(workspace, "Keep unpublished work")
    try:
        if base != git.commit_of("HEAD"):
            target = merging.merge(workspace, base, "HEAD", upstream.tracking)
    except merging.Conflict as conflict:
        raise UserError(
            f"This clone and '{upstream.remote}' both changed the same part of {conflict}, and nothing is lost: merge "
            f"them with `{pull}` (add `-X theirs` to let theirs win), and run again."
        ) from None
    try:
        with writing(workspace):
            git.run("checkout", "--no-track", "-B", upstream.branch, target)
    except GitError as error:
        raise UserError(f"Your edits are in the way of what '{upstream.remote}' has: {error}") from None


def _take_tags(workspace: Workspace, git: Git) -> bool:
    """Adopt the remote's tags in one transaction, so that a kill cannot leave the registry half updated."""
    tags = _Tags(git)
    ours, unpublished = tags.ours, tags.unpublished
    new = {tag: target for tag, target in tags.theirs.items() if ours.get(tag) != target}
    updates: dict[str, str | None] = {}
    for tag in new.keys() & ours.keys() - unpublished.keys():
        if "@" in tag:
            updates[kept := f"replaced/{tag.replace('@', '-')}-{ours[tag][:8]}"] = ours[tag]
            progress.say(f"{tag} was deleted from the Git remote and its number used again. The old one is now {kept}.")
    for name in dataset_names(new):
        registries = Registry(workspace, name), Registry(workspace, name, _THEIR_TAGS)
        updates |= renumbering.reconcile(*registries, unpublished)
    with writing(workspace):
        git.update_refs(TAGS, updates | new)
    return bool(new)


def push(workspace: Workspace) -> None:
    remote = dvc.remote(workspace)
    if remote is None:
        return
    git = Git(workspace.root)
    upstream = _upstream(workspace, git)
    for _ in range(PUSH_ATTEMPTS):
        tags = _gate_waiting(workspace, git)
        _push_data(workspace, git, tags, f"{_PUSHED}/{remote}")
        if upstream is None or _push_git(workspace, git, upstream, tags.unpublished):
            return
    raise TransientError("Other clones kept publishing first. Nothing is lost, and the next run pushes again.")


def _push_data(workspace: Workspace, git: Git, tags: _Tags, pushed: str) -> None:
    """Push the current outputs, and those of the versions that earlier runs could not push."""
    if git.commit_of(pushed) == git.commit_of("HEAD"):
        return
    progress.say("Pushing data and models.")
    waiting = set(git.run("rev-list", "HEAD", *(["--not", pushed] if git.commit_of(pushed) else [])).split())
    made_here = _made_here(git)  # a plain `git push --tags` publishes a version without its data
    versions = {each.commit for name in dataset_names(tags.ours) for each in Registry(workspace, name).versions}
    unpublished = git.run("rev-parse", *(f"{tag}^{{commit}}" for tag in tags.unpublished.values())).split()
    dvc.push(workspace, sorted(versions & waiting & {*made_here, *unpublished} - {git.commit_of("HEAD")}))
    with writing(workspace):
        git.run("update-ref", pushed, "HEAD")


def _push_git(workspace: Workspace, git: Git, upstream: _Upstream, tags: Collection[str]) -> bool:
    """Returns False if another clone was first. Its work is then merged here, ready for another try."""
    if not tags and git.commit_of(upstream.tracking) == git.commit_of("HEAD"):
        return True
    refs, hook = (f"HEAD:{upstream.target}", *(f"{TAGS}/{tag}" for tag in tags)), git.hook("pre-push")
    try:
        with writing(workspace):
            git.reach("push", "--atomic", upstream.remote, *refs, patience=HOOK_SECONDS if hook else 0)
    except GitError as error:
        if _catch_up(workspace, git, upstream):
            return False
        hint = f" Your hook {hook} may have stopped it." if hook else ""
        raise TransientError(f"Could not push to the Git remote '{upstream.remote}' ({error}).{hint}") from None
    _fetch(workspace, git, upstream)
    return True
