import os

import pytest

from lockstep.base.disk_cache import DiskCache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LOCKSTEP_CACHE_SIZE", "1kB")
    return tmp_path


def test_the_least_recently_used_entry_goes_and_other_files_stay(folder):
    (folder / "notes.txt").write_bytes(b"x" * 5000)
    cache = DiskCache()
    for key in "ab":
        cache.write(key, key.encode() * 400)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    cache.read("a")
    cache.write("c", b"c" * 400)
    cache.write("too large", b"d" * 1000)
    assert [cache.read(key) for key in ["a", "b", "c", "too large"]] == [
        b"a" * 400,
        None,
        b"c" * 400,
        None,
    ]
    assert (folder / "notes.txt").exists()


def test_an_entry_under_another_name_is_a_miss(folder):
    cache = DiskCache()
    cache.write("a", b"1")
    cache.write("b", b"2")
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert [cache.read("a"), cache.read("b")].count(None) == 1


def test_a_cache_that_cannot_be_written_warns_once(folder, monkeypatch, caplog):
    (folder / "file").touch()
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(folder / "file" / "cache"))
    cache = DiskCache()
    cache.write("a", b"1")
    cache.write("b", b"2")
    assert cache.read("a") is None
    assert caplog.text.count("cannot write to the cache") == 1
