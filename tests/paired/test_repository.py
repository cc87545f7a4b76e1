import os
import shlex
from pathlib import Path

import pytest

from pytest_mlx.repository import GitError, Repository
from tests.paired.conftest import Git


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_checkout_is_whole_and_changes_nothing_in_the_repository(git, tmp_path):
    (tmp_path / "library").mkdir()
    library = Git(tmp_path / "library")
    library.commit({"inner.py": "old"})
    git("-c", "protocol.file.allow=always", "submodule", "add", library.folder, "third party")
    base = git.commit({"tests/é.py": "old", "src/a.py": "old", ".gitattributes": "tests export-ignore\n"})
    git.commit({"src/a.py": "new"})
    git("config", "core.splitIndex", "true")
    git("sparse-checkout", "set", "--skip-checks", "src", "third party")
    git.write({"src/a.py": "edited", "third party/inner.py": "edited"})
    before = contents(git.folder)

    repository = Repository.around(git.folder / "src")
    assert not repository.is_at("HEAD")
    repository.check_out(base, tmp_path / "base")
    assert Path("src/a.py") in repository.changed(base)
    sources = {
        name: text for name, text in contents(tmp_path / "base").items() if not name.startswith(".git")
    }
    assert sources == dict.fromkeys(["tests/é.py", "src/a.py", "third party/inner.py"], b"old")
    assert contents(git.folder) == before


def test_a_file_that_was_only_touched_has_not_changed(git):
    base = git.commit({"touched.py": "same", "a\tb.py": "old", "gone.py": "old"})
    git.write({"a\tb.py": "new"})
    os.utime(git.folder / "touched.py", (1, 1))
    (git.folder / "gone.py").unlink()
    assert Repository(git.folder).changed(base) == [Path("a\tb.py"), Path("gone.py")]


def test_the_base_is_where_the_branches_parted(git):
    fork = git.commit()
    git.commit({"later": ""})
    git("switch", "--create", "change", fork)
    git.commit({"mine": ""})
    assert Repository(git.folder).merge_base("main") == fork


def test_a_shallow_clone_is_told_what_to_fetch_and_that_works(git, tmp_path):
    fork = git.commit()
    git("switch", "--create", "change")
    git.commit({"mine": ""})
    git("clone", "--depth=1", "--branch=change", git.folder.as_uri(), tmp_path / "clone")
    clone = Repository(tmp_path / "clone")
    with pytest.raises(GitError, match=r"'origin/main' in this shallow clone\. Run `git fetch"):
        clone.merge_base("origin/main")
    clone.git("fetch", "--depth=1", "origin", "main:refs/remotes/origin/main")
    with pytest.raises(GitError, match="did you mean origin/main"):
        clone.merge_base("main")
    with pytest.raises(GitError, match="no commit in common in this shallow") as error:
        clone.merge_base("origin/main")
    clone.git(*str(error.value).split("`")[1].replace("'", "").split()[1:])
    assert clone.merge_base("origin/main") == fork


@pytest.mark.parametrize("ref", ["nowhere", "--help", "HEAD..HEAD", "two\nlines", "HEAD:.gitignore"])
def test_an_unknown_ref_is_one_line(git, ref):
    git.commit()
    with pytest.raises(GitError, match=r"\Agit knows no commit, branch or tag .*\Z"):
        Repository(git.folder).merge_base(ref)


def test_without_git_or_a_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(GitError, match=r"\Aneeds a git repository at .*\Z"):
        Repository.around(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GitError, match="git is not installed"):
        Repository.around(tmp_path)


def test_a_clean_tree_is_at_its_own_commit_only(git):
    first, second = git.commit({"a.py": "old"}), git.commit({"a.py": "new"})
    assert [Repository(git.folder).is_at(one) for one in (first, second)] == [False, True]


def test_a_shallow_submodule_is_told_what_to_fetch_and_that_works(git, tmp_path):
    (tmp_path / "library").mkdir()
    library, local = Git(tmp_path / "library"), ("-c", "protocol.file.allow=always")
    library.commit({"inner.py": "old"})
    git(*local, "submodule", "add", library.folder.as_uri(), "library")
    base = git.commit()
    library.commit({"inner.py": "new"})
    git("-C", "library", "pull")
    git.commit()
    git(*local, "clone", "--recurse-submodules", "--shallow-submodules", git.folder.as_uri(), tmp_path / "ci")
    clone = Repository(tmp_path / "ci")
    with pytest.raises(GitError, match="the submodule library lacks commit") as error:
        clone.check_out(base, tmp_path / "first")
    clone.git(*shlex.split(str(error.value).split("`")[1])[1:])
    clone.check_out(base, tmp_path / "second")
    assert (tmp_path / "second/library/inner.py").read_text() == "old"


def test_a_blobless_clone_fetches_the_base_in_one_request(git, tmp_path):
    base = git.commit({f"{number}.py": f"old {number}" for number in range(5)})
    git.commit({f"{number}.py": f"new {number}" for number in range(5)})
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "--filter=blob:none", git.folder.as_uri(), tmp_path / "clone")
    packs = tmp_path / "clone/.git/objects/pack"
    before = len(list(packs.glob("*.pack")))
    Repository(tmp_path / "clone").check_out(base, tmp_path / "base")
    assert (tmp_path / "base/4.py").read_text() == "old 4"
    assert len(list(packs.glob("*.pack"))) == before + 1


def test_only_lfs_files_that_have_changed_are_downloaded(git, tmp_path):
    download = f'test -n "$GIT_LFS_SKIP_SMUDGE" && exec cat; echo %f >> {tmp_path}/downloads; tr a-z A-Z'
    git("config", "filter.lfs.smudge", download)
    git("config", "filter.lfs.clean", "tr A-Z a-z")
    base = git.commit({".gitattributes": "*.bin filter=lfs", "kept.bin": "KEPT", "changed.bin": "OLD"})
    git.commit({"changed.bin": "NEW"})
    Repository(git.folder).check_out(base, tmp_path / "base")
    assert [(tmp_path / "base" / name).read_text() for name in ("kept.bin", "changed.bin")] == ["KEPT", "OLD"]
    assert (tmp_path / "downloads").read_text().split() == ["changed.bin"]
