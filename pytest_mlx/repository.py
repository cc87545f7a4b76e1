"""Reading commits out of the user's git repository. Nothing here writes to it."""

import functools
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

# With these set, even a private index would leave files in .git, or leave out files.
_PLAIN_INDEX = (
    "-c",
    "core.splitIndex=false",
    "-c",
    "core.sparseCheckout=false",
    "-c",
    "core.fsmonitor=false",
)
_SUBMODULE = r"(?:^|\0)160000 commit (\w+)\t([^\0]+)"  # an entry of `git ls-tree -z`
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

    def git(self, *arguments: str, **environ: str) -> str:
        try:
            done = subprocess.run(
                ["git", "--no-optional-locks", *arguments],
                cwd=self.root,
                env=os.environ | environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError:
            raise GitError("git is not installed, or not on PATH") from None
        if done.returncode:
            error = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise GitError(error or f"git {arguments[0]} ended with status {done.returncode}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def answer(self, *arguments: str) -> str | None:
        """Return git's output; None if it has no answer, or there is no git or no repository."""
        try:
            return self.git(*arguments)
        except GitError:
            return None

    def commit(self, ref: str) -> str:
        """Return the full name of the commit that a branch, tag or abbreviation stands for."""
        found = self._find(ref)
        if found:
            return found
        if self._find(f"origin/{ref}"):
            raise GitError(f"git knows no {ref!r}; did you mean origin/{ref}?")
        raise self._lacks(f"git knows no commit, branch or tag {ref!r}")

    def merge_base(self, ref: str) -> str:
        found = self.answer("merge-base", self.commit("HEAD"), self.commit(ref))
        if found:
            return found
        raise self._lacks(f"HEAD and {ref!r} have no commit in common")

    def commits_between(self, good: str, bad: str) -> dict[str, list[str]]:
        """Return the descendants of `good` up to `bad`, each after its parents and with their names."""
        listing = self.git(
            "rev-list", "--ancestry-path", "--topo-order", "--reverse", "--parents", f"{good}..{bad}"
        )
        lines = map(str.split, listing.splitlines())
        commits = {commit: parents for commit, *parents in lines}
        if commits:
            return commits
        raise self._lacks(f"{good[:10]} does not come before {bad[:10]}")

    def changed(self, commit: str) -> list[Path]:
        """Return the files of a commit that the working tree has modified or deleted."""
        # Not `git diff`, which rewrites the index; nor --name-only, which lists a file that was only touched.
        listing = self.git("diff-index", "--numstat", "-z", "--diff-filter=a", commit, "--")
        return list(map(Path, re.findall(r"\S+\t\S+\t([^\0]+)\0", listing)))

    def working_files(self) -> list[Path]:
        """Return the files that git does not ignore, committed or not, from the root."""
        names = self.git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return list(map(Path, names.split("\0")[:-1]))

    def is_at(self, commit: str) -> bool:
        """Return whether the working tree has no tracked file that differs from the commit's."""
        same = self.describe(commit, "%T") == self.describe("HEAD", "%T")
        return same and not self.git("status", "--porcelain", "--untracked-files=no")

    def describe(self, commit: str, layout: str) -> str:
        return self.git("log", "-1", "--no-show-signature", f"--format={layout}", commit, "--")

    def check_out(self, commit: str, folder: Path) -> None:
        """Write a commit's files into a folder, with those of every submodule that is here.

        An LFS file that is the same in the working tree becomes a link to it, and is not downloaded.
        """
        # A private index: a worktree would have to be registered, and an archive omits export-ignore files.
        folder.mkdir(parents=True, exist_ok=True)
        index = folder / ".git-index"
        git = functools.partial(self.git, *_PLAIN_INDEX, f"--work-tree={folder}", GIT_INDEX_FILE=str(index))
        # Unlike checkout-index, this fetches all that a blobless clone lacks in one request.
        git("read-tree", "--reset", "-u", "--no-recurse-submodules", commit, GIT_LFS_SKIP_SMUDGE="1")
        large = git("ls-files", "-z", ":(top,attr:filter=lfs)")
        changed = set(map(str, self.changed(commit))) if large else ()
        for name in large.split("\0")[:-1]:
            (folder / name).unlink(missing_ok=True)
            if name in changed or not (self.root / name).exists():
                git("checkout-index", "--", name)
            else:
                (folder / name).symlink_to(self.root / name)
        index.unlink()
        for pinned, name in re.findall(_SUBMODULE, self.git("ls-tree", "-r", "-z", commit)):
            submodule = Repository(self.root / name)
            if not (submodule.root / ".git").exists():
                continue
            if not submodule._find(pinned):
                deepen = " --unshallow" if submodule._is_shallow() else ""
                fetch = f"git -C {shlex.quote(str(submodule.root))} fetch{deepen} origin {pinned}"
                raise GitError(f"the submodule {name} lacks commit {pinned[:10]}: run `{fetch}`")
            submodule.check_out(pinned, folder / name)

    def _find(self, ref: str) -> str | None:
        return self.answer("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def _lacks(self, message: str) -> GitError:
        return GitError(f"{message} in this shallow clone. {_FETCH}" if self._is_shallow() else message)

    def _is_shallow(self) -> bool:
        return self.git("rev-parse", "--is-shallow-repository") == "true"
