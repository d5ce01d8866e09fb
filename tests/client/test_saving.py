"""Saving a returned file beside others."""

import pytest

from cosmo_deerflow import ResultFile
from cosmo_deerflow.model.files import File


async def save(name, data, folder):
    return (await ResultFile.of(File(name, len(data), data)).save(folder)).name


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("report.md", "report.md", "report (2).md"),
        ("a.tar.gz", "a.tar.gz", "a.tar (2).gz"),
        ("notes", "notes", "notes (2)"),
        ("../.what?.txt", "what_.txt", "what_ (2).txt"),
    ],
)
async def test_each_content_of_a_name_is_saved_once(tmp_path, name, first, second):
    names = [await save(name, data, tmp_path) for data in (b"one", b"two", b"two", b"one")]
    assert names == [first, second, second, first]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {first: b"one", second: b"two"}


async def test_a_link_a_folder_or_another_name_does_not_pass_for_the_file(tmp_path):
    (tmp_path / "other.md").write_bytes(b"one")
    (tmp_path / "report.md").symlink_to("other.md")
    (tmp_path / "report (2).md").mkdir()
    assert [await save("report.md", b"one", tmp_path) for _ in range(2)] == ["report (3).md"] * 2
