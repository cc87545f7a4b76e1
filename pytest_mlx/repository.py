"""Reading commits out of the user's git repository. Nothing here writes to it."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# With these set, even a private index would leave files in .git, or leave out files.
_PLAIN_INDEX = ("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false")
_SUBMODULE_MODE = "160000"
_FETCH = (
    "Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, "
    "or give actions/checkout `fetch-depth: 0`"
)


class GitError(ValueError):
    """The message is one line, and says what to do."""


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        try:
            return cls(Path(cls(folder).git("rev-parse", "--show-toplevel")).resolve())
        except GitError as error:
            raise GitError(f"needs a git repository at {folder}: {error}") from None

    def git(self, *arguments: str, environ: Mapping[str, str] | None = None) -> str:
        try:
            done = subprocess.run(
                ["git", "--no-optional-locks", *arguments],
                cwd=self.root,
                env={**os.environ, **(environ or {})},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError:
            raise GitError("git is not installed, or not on PATH") from None
        if done.returncode:
            raise GitError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
        return os.fsdecode(done.stdout).removesuffix("\n")

    def answer(self, *arguments: str) -> str | None:
        """Return git's output; None if it has no answer, or there is no git or no repository."""
        try:
            return self.git(*arguments)
        except GitError:
            return None

    def commit(self, ref: str) -> str:
        """Return the full name of the commit that a branch, tag or abbreviation stands for."""
        if found := self._find(ref):
            return found
        if self._find(f"origin/{ref}"):
            raise GitError(f"git knows no {ref!r}; did you mean origin/{ref}?")
        if self._is_shallow():
            raise GitError(f"{ref!r} is not in this shallow clone. {_FETCH}")
        raise GitError(f"git knows no commit, branch or tag {ref!r}")

    def merge_base(self, ref: str) -> str:
        commits = self.commit("HEAD"), self.commit(ref)
        if found := self.answer("merge-base", *commits):
            return found
        if self._is_shallow():
            raise GitError(f"the merge base with {ref!r} is not in this shallow clone. {_FETCH}")
        raise GitError(f"HEAD and {ref!r} have no commit in common")

    def commits_between(self, good: str, bad: str) -> dict[str, list[str]]:
        """Return the descendants of `good` up to `bad`, each after its parents and with their names."""
        order = ("--ancestry-path", "--topo-order", "--reverse", "--parents")
        lines = map(str.split, self.git("rev-list", *order, f"{good}..{bad}").splitlines())
        if commits := {commit: parents for commit, *parents in lines}:
            return commits
        advice = f" in this shallow clone. {_FETCH}" if self._is_shallow() else ""
        raise GitError(f"{good[:10]} does not come before {bad[:10]}{advice}")

    def changed(self, commit: str) -> list[str]:
        """Return the files of a commit that the working tree has modified or deleted."""
        # Not `git diff`, which rewrites the index. This may also list a file that was only touched.
        return self.git("diff-index", "--name-only", "-z", "--diff-filter=a", commit, "--").split("\0")[:-1]

    def working_files(self) -> list[Path]:
        """Return the files that git does not ignore, committed or not, from the root."""
        names = self.git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return list(map(Path, names.split("\0")[:-1]))

    def is_at(self, commit: str) -> bool:
        """Return whether the working tree has no tracked file that differs from the commit's."""
        same = self.describe(commit, "%T") == self.describe("HEAD", "%T")
        return same and not self.git("status", "--porcelain", "--untracked-files=no")

    def files(self, commit: str, folder: Path) -> set[Path]:
        """Return the files that a commit has in one folder of the working tree."""
        names = self.git("--literal-pathspecs", "ls-tree", "-z", "--name-only", commit, f"{folder}/")
        return {self.root / name for name in names.split("\0")[:-1]}

    def describe(self, commit: str, layout: str) -> str:
        return self.git("log", "-1", "--no-show-signature", f"--format={layout}", commit, "--")

    def check_out(self, commit: str, folder: Path) -> None:
        """Write a commit's files into a folder, with those of every submodule that is here.

        An LFS file that is the same in the working tree becomes a link to it, and is not downloaded.
        """
        # A private index: a worktree would have to be registered, and an archive omits export-ignore files.
        folder.mkdir(parents=True, exist_ok=True)
        index = folder / ".git-index"
        private = {"GIT_INDEX_FILE": str(index)}
        settings = [*(f for setting in _PLAIN_INDEX for f in ("-c", setting)), f"--work-tree={folder}"]
        # Unlike checkout-index, this fetches all that a blobless clone lacks in one request.
        read = ("read-tree", "--reset", "-u", "--no-recurse-submodules", commit)
        self.git(*settings, *read, environ=private | {"GIT_LFS_SKIP_SMUDGE": "1"})
        large = self.git(*settings, "ls-files", "-z", ":(top,attr:filter=lfs)", environ=private)
        changed = set(self.changed(commit)) if large else ()
        for name in large.split("\0")[:-1]:
            (folder / name).unlink(missing_ok=True)
            if name in changed or not (self.root / name).exists():
                self.git(*settings, "checkout-index", "--", name, environ=private)
            else:
                (folder / name).symlink_to(self.root / name)
        index.unlink()
        for entry in self.git("ls-tree", "-r", "-z", commit).split("\0"):
            if entry.startswith(_SUBMODULE_MODE):
                facts, _, name = entry.partition("\t")
                self._check_out_submodule(name, facts.split()[2], folder)

    def _check_out_submodule(self, name: str, commit: str, folder: Path) -> None:
        submodule = Repository(self.root / name)
        if not (submodule.root / ".git").exists():
            return
        if not submodule._find(commit):
            deepen = " --unshallow" if submodule._is_shallow() else ""
            fetch = f"git -C {shlex.quote(str(submodule.root))} fetch{deepen} origin {commit}"
            raise GitError(f"the submodule {name} lacks commit {commit[:10]}: run `{fetch}`")
        submodule.check_out(commit, folder / name)

    def _find(self, ref: str) -> str | None:
        return self.answer("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def _is_shallow(self) -> bool:
        return self.git("rev-parse", "--is-shallow-repository") == "true"
