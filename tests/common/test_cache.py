"""The cache folder: who may write to it, and what a damaged or unusable one costs."""

import errno
import os
import threading
import time
from types import SimpleNamespace

import pytest

from engine_plugin import Config
from engine_plugin.common import _cache
from engine_plugin.common._cache import Cache


def test_of_eight_that_start_together_one_compiles(tmp_path):
    made, got = [], []

    def make():
        time.sleep(0.1)
        made.append(1)
        return b"binary"

    threads = [
        threading.Thread(target=lambda: got.append(Cache(tmp_path / "c").read_or_make("k", make)))
        for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (made, got) == ([1], [b"binary"] * 8)
    assert (tmp_path / "c").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage", [lambda content: b"", lambda content: content[:-1], lambda content: content[:-1] + b"!"]
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    cache = Cache(tmp_path / "c")
    cache.write("k", b"old")
    (tmp_path / "c" / "k").write_bytes(damage((tmp_path / "c" / "k").read_bytes()))
    assert cache.read_or_make("k", lambda: b"new") == cache.read("k") == b"new"


@pytest.mark.parametrize("flaw", ["open to all", "another user's", "under a file", "unwritable entry"])
def test_a_cache_that_cannot_be_used_costs_only_a_warning(tmp_path, flaw, caplog, monkeypatch):
    folder = tmp_path / "c"
    Cache(folder).write("k", b"planted")
    if flaw == "open to all":
        folder.chmod(0o777)
    elif flaw == "another user's":
        monkeypatch.setattr(_cache, "_ROOT", -1)
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    elif flaw == "under a file":
        folder = folder / "k" / "c"
    else:
        (folder / "k").unlink()
        (folder / "k").mkdir()
    cache = Cache(folder)
    assert [cache.read_or_make("k", lambda: b"fresh") for _ in range(2)] == [b"fresh"] * 2
    assert len([record for record in caplog.records if "its cache" in record.message]) == 1


def read_only(*_, **__):
    raise OSError(errno.EROFS, "Read-only file system")


def test_a_read_only_cache_of_roots_is_read(tmp_path, caplog, monkeypatch):
    Cache(tmp_path / "c").write("k", b"warm")
    (tmp_path / "c").chmod(0o755)
    monkeypatch.setattr(_cache, "_ROOT", os.getuid())
    monkeypatch.setattr(os, "getuid", lambda: _cache._ROOT + 1)
    with monkeypatch.context() as mounted:
        mounted.setattr(os, "open", read_only)
        cache = Cache(tmp_path / "c")
        assert cache.read_or_make("k", None) == b"warm" and not caplog.records
        assert [cache.read_or_make("new", lambda: b"fresh") for _ in range(2)] == [b"fresh"] * 2
    (record,) = caplog.records
    assert "cannot write to its cache" in record.message and "Read-only file system" in record.message


@pytest.mark.parametrize("is_another_members", [False, True])
def test_a_groups_cache_is_read_only_if_that_group_is_trusted(
    tmp_path, caplog, monkeypatch, is_another_members
):
    def read(group):
        monkeypatch.setenv("TPFUSE_CACHE_GROUP", group)
        return Cache(folder).read("k")

    Cache(folder := tmp_path / "c").write("k", b"warm")
    # What Kubernetes' fsGroup does to a volume.
    folder.chmod(0o2770)
    (folder / "k").chmod(0o664)
    gid = folder.stat().st_gid
    if is_another_members:
        monkeypatch.setattr(_cache, "_ROOT", -1)
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert [read(group) for group in ("", str(gid + 1), f" {gid}\n")] == [None, None, b"warm"]
    assert f"set TPFUSE_CACHE_GROUP={gid} to trust its group" in caplog.records[0].message
    assert ("belongs to user" in caplog.records[0].message) == is_another_members
    monkeypatch.setattr(_cache.grp, "getgrnam", lambda name: SimpleNamespace(gr_gid={"serving": gid}[name]))
    assert read("serving") == b"warm"
    folder.chmod(0o777)
    assert read(str(gid)) is None and "every user can write to it" in caplog.records[-1].message
    monkeypatch.setenv("TPFUSE_CACHE_GROUP", "-1")
    with pytest.raises(ValueError, match="TPFUSE_CACHE_GROUP: expected a group's number or name, not '-1'"):
        Config()


@pytest.mark.parametrize(("folder_mode", "found"), [(0o700, b"old"), (0o755, b"new")])
def test_an_entry_that_others_can_write_is_made_again(tmp_path, folder_mode, found):
    Cache(folder := tmp_path / "c").write("k", b"old")
    folder.chmod(folder_mode)
    (folder / "k").chmod(0o666)
    assert Cache(folder).read_or_make("k", lambda: b"new") == Cache(folder).read("k") == found
