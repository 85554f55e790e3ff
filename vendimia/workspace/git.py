"""Git, through its command line, whatever the user's settings, hooks and ignore rules are."""

import io
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from vendimia import progress
from vendimia.errors import UserError
from vendimia.listing import is_system_file

TRAILER = "Made-by: vendimia"
# How long a remote may be silent. A stalled one would otherwise hold the workspace, and cancel every later run.
REMOTE_SECONDS = 60
_FALLBACK_IDENTITY = {"NAME": "Vendimia", "EMAIL": "vendimia@localhost"}
# A hook or another tool may have set these for its own commands, or for a different repository.
_FOREIGN = re.compile(r"GIT_(DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|\w+_PATHSPECS)")
_SETTINGS = (
    *("gc.autoDetach=false", "maintenance.autoDetach=false"),  # background maintenance would outlive the run
    "core.safecrlf=false",  # with core.autocrlf, it refuses every file that has Unix line ends
    "log.showSignature=false",
    "fetch.unpackLimit=1",  # or a small fetch reports no progress
)
# The commands that reach a remote. With the user's settings they could delete this clone's tags, or publish others.
_REMOTE_OPTIONS = {
    "fetch": ("--progress", "--no-prune-tags", "--refmap="),
    "push": ("--progress", "--no-follow-tags"),
    "ls-remote": (),
}
# The user's hooks are for their own work, but one may guard what leaves the machine, or upload for Git LFS.
# `rev-parse` runs none, and tells where they are.
_WITH_HOOKS = ("push", "rev-parse")
_PROGRESS = re.compile(r"(?m)^(remote: )?(\w+ (objects|deltas):|Total \d|Delta compression).*$")


class GitError(UserError):
    """A Git command failed. The message has Git's own words for why."""


class Git:
    def __init__(self, root: Path, index: Path | None = None) -> None:
        """With `index`, commands use that file and leave what the user has staged alone."""
        self.root = root
        self._env = {key: value for key, value in os.environ.items() if not _FOREIGN.fullmatch(key)}
        self._env |= {"LC_ALL": "C", "GIT_CEILING_DIRECTORIES": str(root.parent), "GIT_OPTIONAL_LOCKS": "0"}
        self._env |= {"GIT_INDEX_FILE": str(index)} if index else {}
        # The pre-push hook of `dvc install` calls `dvc`, which is not on the path under cron.
        self._env["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])

    def run(self, *args: str, stdin: str = "") -> str:
        if args[0] in _REMOTE_OPTIONS:
            return self.reach(*args)
        return self.raw(*args, stdin=stdin.encode()).decode(errors="replace").rstrip("\n")

    def raw(self, *args: str, stdin: bytes = b"") -> bytes:
        with self._start(args, subprocess.PIPE, subprocess.PIPE) as process:
            output, errors = process.communicate(stdin)
        if process.returncode:
            raise _failure(args[0], errors + output)
        return output

    def reach(self, command: str, *args: str, patience: float = 0) -> str:
        """Run a command on a remote, for as long as it reports progress every `patience` seconds."""
        patience = patience or REMOTE_SECONDS
        # A file, as a pipe would be kept open by the `ssh` of a Git that has been stopped.
        with tempfile.TemporaryFile() as log:
            with self._start([command, *_REMOTE_OPTIONS[command], *args], subprocess.DEVNULL, log.fileno()) as process:
                try:
                    _wait_while_it_writes(process, log.fileno(), patience)
                except subprocess.TimeoutExpired:
                    raise GitError(f"`git {command}` had no answer for {patience:g} seconds") from None
                finally:
                    process.terminate()
            log.seek(0)
            said = log.read()
        if process.returncode:
            raise _failure(command, said)
        return said.decode(errors="replace").rstrip("\n")

    def _start(self, args: Sequence[str], stdin: int, output: int) -> subprocess.Popen[bytes]:
        settings = _SETTINGS if args[0] in _WITH_HOOKS else (*_SETTINGS, f"core.hooksPath={os.devnull}")
        command = ["git", *(word for setting in settings for word in ("-c", setting)), *args]
        try:
            return subprocess.Popen(command, cwd=self.root, env=self._env, stdin=stdin, stdout=output, stderr=output)
        except FileNotFoundError:
            raise UserError("Git is not installed, and a workspace is a Git repository: install it.") from None

    def ask(self, *args: str) -> str | None:
        """The output, or None if the command fails."""
        try:
            return self.run(*args)
        except GitError:
            return None

    def commit_of(self, revision: str) -> str | None:
        return self.ask("rev-parse", "--quiet", "--verify", f"{revision}^{{commit}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", older, newer) is not None

    def refs(self, prefix: str) -> dict[str, str]:
        """The object of each ref below the prefix, by the rest of its name."""
        lines = self.run("for-each-ref", "--format=%(refname) %(objectname)", prefix).split("\n")
        return dict(line.removeprefix(f"{prefix}/").split(" ") for line in lines if line)

    def objects(self, hashes: Sequence[str]) -> list[str]:
        """The text of each of these objects, from one Git command."""
        stream = io.BytesIO(self.raw("cat-file", "--batch", stdin="\n".join(hashes).encode()) if hashes else b"")
        texts = []
        for name in hashes:
            if not (size := stream.readline().split()[-1]).isdigit():
                raise GitError(f"Git has lost the object {name}: `git fsck` tells more.")
            texts.append(stream.read(int(size) + 1)[:-1].decode(errors="replace"))
        return texts

    def update_refs(self, prefix: str, targets: Mapping[str, str | None]) -> None:
        """Set these refs below the prefix, and delete those without a target: all of them or none."""
        lines = (f"update {prefix}/{ref} {to}\n" if to else f"delete {prefix}/{ref}\n" for ref, to in targets.items())
        if targets:
            self.run("update-ref", "--stdin", stdin="".join(lines))

    def usual_remote(self) -> str | None:
        """The current branch's, or else `origin`, or else the first."""
        if not (remotes := (self.ask("remote") or "").split()):
            return None
        own = self.ask("config", f"branch.{self.ask('symbolic-ref', '--short', 'HEAD')}.remote")
        return own or ("origin" if "origin" in remotes else remotes[0])

    @cached_property
    def folder(self) -> Path:
        """Git's own. In a worktree or a submodule, `.git` is a file that points to it."""
        return own if (own := self.root / ".git").is_dir() else self.root / self.run("rev-parse", "--git-common-dir")

    def exclude_file(self) -> Path:
        return self.folder / "info/exclude"

    def hook(self, name: str) -> Path | None:
        """The user's hook of this name, if there is one."""
        path = self.root / self.run("rev-parse", "--git-path", f"hooks/{name}")
        return path if os.access(path, os.X_OK) else None

    def identity(self) -> str:
        """The user's `name <address>`, or Vendimia's own if Git has none configured."""
        if self.ask("-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT") is None:
            for role in ("AUTHOR", "COMMITTER"):
                for field, value in _FALLBACK_IDENTITY.items():
                    self._env.setdefault(f"GIT_{role}_{field}", value)
        return self.run("var", "GIT_COMMITTER_IDENT").rsplit(" ", 2)[0]

    def changed(self, paths: Sequence[str]) -> list[str]:
        """Those of these files that are not as in the last commit.

        An ignore rule such as `*.csv` hides none of them, except a hidden file, such as a configuration that the user
        keeps private. What an operating system has left in a folder is never listed.
        """
        options = "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignored=traditional"
        entries = ((each[:2], each[3:]) for each in self.run("status", *options, "--", *paths).split("\0") if each)
        return [path for state, path in entries if not is_system_file(path) or (path in paths and state != "!!")]

    def commit(self, paths: Sequence[str], subject: str) -> None:
        """Commit these files and no others; whatever else the user has staged stays staged."""
        if changed := self.changed(paths):
            self.identity()
            self.run("add", "--force", "--", *changed)
            if changed := self.changed(changed):
                arguments = "--only", "-m", subject, "-m", TRAILER, "--", *changed
                try:
                    self.run("commit", *arguments)
                except GitError as error:
                    if self.ask("config", "--type=bool", "commit.gpgsign") != "true":
                        raise
                    self.run("commit", "--no-gpg-sign", *arguments)
                    progress.say(
                        f"The commit '{subject}' is unsigned, as commit.gpgsign's key is out of reach: {error}"
                    )


def _wait_while_it_writes(process: subprocess.Popen[bytes], log: int, patience: float) -> None:
    """Raises TimeoutExpired if the process has not ended, and its log has not grown for `patience` seconds."""
    while process.returncode is None:
        size = os.fstat(log).st_size
        try:
            process.wait(patience)
        except subprocess.TimeoutExpired:
            if os.fstat(log).st_size == size:
                raise


def _failure(command: str, output: bytes) -> GitError:
    said = " ".join(_PROGRESS.sub("", output.decode(errors="replace")).split())
    return GitError(f"`git {command}` failed: {re.sub('://[^/@ ]+@', '://', said)}")  # an address may hold a password
