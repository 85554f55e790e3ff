"""Keep several clones of a workspace in step.

Before a run: fetch with tags and fast-forward. After it: `dvc push`, then one atomic Git push of the
branch and the tags. Git is pushed only where a DVC remote is set, so no tag ever names data that
others cannot get, and a plain clone of somebody's repository never pushes to it.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from vendimia import progress
from vendimia.errors import PassingError, UserError
from vendimia.files import write_text
from vendimia.layout import Workspace
from vendimia.workspace import dvc
from vendimia.workspace.git import TRAILER, Git, GitError
from vendimia.workspace.guard import writing
from vendimia.workspace.registry import TAG
from vendimia.workspace.setup import commit

_THEIR_TAGS = "refs/vendimia/remote-tags"


@dataclass(frozen=True)
class _Upstream:
    remote: str
    branch: str  # here
    target: str  # there

    @property
    def tracking(self) -> str:
        return f"refs/remotes/{self.remote}/{self.target.removeprefix('refs/heads/')}"


def _upstream(workspace: Workspace, git: Git) -> _Upstream | None:
    remotes = (git.ask("remote") or "").split()
    if not remotes or not dvc.remote(workspace):
        return None
    branch = git.ask("symbolic-ref", "--short", "HEAD")
    if branch is None:
        raise UserError("This workspace is on no branch, so its results could not be shared: `git switch` to one.")
    remote = git.ask("config", f"branch.{branch}.remote") or ("origin" if "origin" in remotes else remotes[0])
    return _Upstream(remote, branch, git.ask("config", f"branch.{branch}.merge") or f"refs/heads/{branch}")


def _tags(git: Git, prefix: str) -> dict[str, str]:
    lines = git.run("for-each-ref", "--format=%(refname) %(objectname)", prefix).splitlines()
    tags = dict(line.removeprefix(f"{prefix}/").split() for line in lines)
    return {tag: target for tag, target in tags.items() if TAG.fullmatch(tag)}


def _unpublished(git: Git) -> list[str]:
    theirs = _tags(git, _THEIR_TAGS)
    return [tag for tag, target in _tags(git, "refs/tags").items() if theirs.get(tag) != target]


def _fetch(workspace: Workspace, git: Git, upstream: _Upstream) -> None:
    refspecs = (f"+refs/heads/*:refs/remotes/{upstream.remote}/*", f"+refs/tags/*:{_THEIR_TAGS}/*")
    try:
        with writing(workspace):
            git.run("fetch", "--no-tags", "--prune", upstream.remote, *refspecs)
    except GitError as error:
        raise PassingError(f"Could not fetch from the Git remote '{upstream.remote}' ({error}).") from None


def _is_overtaken(git: Git, upstream: _Upstream) -> bool:
    ours, head = _tags(git, "refs/tags"), git.commit_of(upstream.tracking)
    new_tags = any(ours.get(tag) != target for tag, target in _tags(git, _THEIR_TAGS).items())
    return new_tags or bool(head and not git.is_ancestor(head, "HEAD"))


def _withdraw(workspace: Workspace, git: Git) -> list[str]:
    tags = _unpublished(git)
    with writing(workspace):
        git.run("update-ref", "--stdin", stdin="".join(f"delete refs/tags/{tag}\n" for tag in tags))
    return tags


def pull(workspace: Workspace) -> None:
    git = Git(workspace.root)
    upstream = _upstream(workspace, git) if (workspace.root / ".git").exists() else None
    if upstream is None:
        return
    _fetch(workspace, git, upstream)
    if not _is_overtaken(git, upstream):
        return
    if withdrawn := _withdraw(workspace, git):
        progress.say(f"Another clone published first, so the unpublished {', '.join(withdrawn)} are withdrawn.")
    with writing(workspace):
        if git.commit_of(upstream.tracking) and not git.is_ancestor(upstream.tracking, "HEAD"):
            _move_to(workspace, git, upstream)
        updates = (f"update refs/tags/{tag} {target}\n" for tag, target in _tags(git, _THEIR_TAGS).items())
        git.run("update-ref", "--stdin", stdin="".join(updates))


def _move_to(workspace: Workspace, git: Git, upstream: _Upstream) -> None:
    """Fast-forward. This clone's own unpublished runs go to a side branch; its settings and feedback come along."""
    advice = f"merge it with `git pull --no-rebase -X theirs {upstream.remote} {upstream.branch}` and run again"
    base, ours = git.ask("merge-base", "HEAD", upstream.tracking), f"{upstream.tracking}..HEAD"
    if base is None or git.run("rev-list", "--invert-grep", f"--grep={TRAILER}", ours):
        raise UserError(f"Both this clone and '{upstream.remote}' have new commits: {advice}.")
    params = _merged_params(workspace, git, base, upstream.tracking, advice)

    commit(workspace, "Keep unpublished work")
    head = git.run("rev-parse", "HEAD")
    if head != base:
        git.run("branch", "--force", f"unpublished/{head[:8]}", head)
        progress.say(f"This clone's unpublished work is kept on the branch unpublished/{head[:8]}.")
    feedback = git.run("diff", "--name-only", "--diff-filter=A", base, head, "--", "feedback").splitlines()
    pointers = {path: (workspace.root / path).read_text() for path in feedback}
    try:
        git.run("checkout", "--no-track", "-B", upstream.branch, upstream.tracking)
    except GitError as error:
        raise UserError(f"Your edits are in the way of what '{upstream.remote}' has: {error}") from None
    for path, text in {**pointers, "params.yaml": params}.items():
        write_text(workspace.root / path, text)


def _merged_params(workspace: Workspace, git: Git, base: str, theirs: str, advice: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        sides = [Path(folder, name) for name in ("base", "theirs")]
        for path, revision in zip(sides, (base, theirs), strict=True):
            path.write_text(git.run("show", f"{revision}:params.yaml") + "\n")
        merged = git.ask("merge-file", "--stdout", str(workspace.params), *map(str, sides))
    if merged is None:
        raise UserError(f"This clone and the remote changed the same lines of params.yaml: commit yours, {advice}.")
    return merged + "\n"


def push(workspace: Workspace) -> None:
    remote = dvc.remote(workspace)
    if remote is None:
        return
    git = Git(workspace.root)
    pushed = f"refs/vendimia/pushed/{remote}"
    upstream = _upstream(workspace, git)
    if git.commit_of(pushed) != git.commit_of("HEAD"):
        progress.say("Pushing data and models.")
        # With the versions that earlier runs here could not push. The log of HEAD tells which were made here.
        waiting = set(git.run("rev-list", "HEAD", *(["--not", pushed] if git.commit_of(pushed) else [])).split())
        made_here = git.run("reflog", "--format=%H", "--grep-reflog=^commit", "HEAD").split()
        dvc.push(workspace, [each for each in made_here if each in waiting and each != git.commit_of("HEAD")])
        with writing(workspace):
            git.run("update-ref", pushed, "HEAD")
    if upstream:
        _push_git(workspace, git, upstream)


def _push_git(workspace: Workspace, git: Git, upstream: _Upstream) -> None:
    tags = _unpublished(git)
    if not tags and git.commit_of(upstream.tracking) == git.commit_of("HEAD"):
        return
    try:
        with writing(workspace):
            git.run(
                "push", "--atomic", upstream.remote, f"HEAD:{upstream.target}", *(f"refs/tags/{tag}" for tag in tags)
            )
    except GitError as error:
        _fetch(workspace, git, upstream)
        if not _is_overtaken(git, upstream):
            raise PassingError(f"Could not push to the Git remote '{upstream.remote}' ({error}).") from None
        withdrawn = ", ".join(_withdraw(workspace, git)) or "nothing"
        raise UserError(
            f"Another clone published first, so this one withdrew {withdrawn}: run the same command again "
            "to build on what it published."
        ) from None
    _fetch(workspace, git, upstream)
