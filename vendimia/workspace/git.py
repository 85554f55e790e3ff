"""Git, through its command line."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vendimia.errors import UserError

TRAILER = "Made-by: vendimia"
# A stalled remote would otherwise hold the workspace, and cancel every later run.
REMOTE_SECONDS = 600
_FALLBACK_IDENTITY = {"NAME": "Vendimia", "EMAIL": "vendimia@localhost"}
# A hook or another tool may have pointed these at a different repository.
_FOREIGN = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(Exception):
    pass


class Git:
    def __init__(self, root: Path, index: Path | None = None) -> None:
        """With `index`, commands use that file and leave what the user has staged alone."""
        self.root = root
        self._env = {key: value for key, value in os.environ.items() if key not in _FOREIGN}
        self._env |= {"LC_ALL": "C", "GIT_CEILING_DIRECTORIES": str(root.parent), "GIT_OPTIONAL_LOCKS": "0"}
        self._env |= {"GIT_INDEX_FILE": str(index)} if index else {}

    def run(self, *args: str, stdin: str = "") -> str:
        return self.raw(*args, stdin=stdin.encode()).decode(errors="replace").rstrip("\n")

    def raw(self, *args: str, stdin: bytes = b"") -> bytes:
        limit = REMOTE_SECONDS if args[0] in ("fetch", "push", "ls-remote") else None
        try:
            # Without background maintenance, which would outlive the run.
            command = ["git", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false", *args]
            done = subprocess.run(
                command, cwd=self.root, env=self._env, input=stdin, capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"it did not finish in {limit} seconds") from None
        except FileNotFoundError:
            raise UserError("Git is not installed, and a workspace is a Git repository: install it.") from None
        if done.returncode:
            said = " ".join((done.stderr + done.stdout).decode(errors="replace").split())
            raise GitError(re.sub(r"://[^/@ ]+@", "://", said))  # a remote's address may hold a password
        return done.stdout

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

    def exclude_file(self) -> Path:
        if (self.root / ".git").is_dir():  # it is a file in a worktree or a submodule
            return self.root / ".git/info/exclude"
        return self.root / self.run("rev-parse", "--git-path", "info/exclude")

    def identity(self) -> str:
        """The user's `name <address>`, or Vendimia's own if Git has none configured."""
        if self.ask("-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT") is None:
            for role in ("AUTHOR", "COMMITTER"):
                for field, value in _FALLBACK_IDENTITY.items():
                    self._env.setdefault(f"GIT_{role}_{field}", value)
        return self.run("var", "GIT_COMMITTER_IDENT").rsplit(" ", 2)[0]

    def changed(self, paths: Sequence[str]) -> list[str]:
        """Those of these files that are not as in the last commit."""
        status = self.run("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", *paths)
        return [entry[3:] for entry in status.split("\0") if entry]

    def commit(self, paths: Sequence[str], subject: str) -> None:
        """Commit these files and no others; whatever else the user has staged stays staged."""
        if changed := self.changed(paths):
            self.identity()
            self.run("add", "--", *changed)
            if changed := self.changed(changed):
                self.run("commit", "--no-verify", "--only", "-m", subject, "-m", TRAILER, "--", *changed)
