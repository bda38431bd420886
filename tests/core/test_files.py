"""Config and plan files as people save them, and the cache folder."""

import math
import os
import threading
import time

import pytest

from engine_plugin import Config
from engine_plugin._cache import Cache
from engine_plugin.strategies._plan import Plan

CONFIG = "timeout_s: 5\nworkspace_bytes: 64MiB\ndeterministic: true\n"
PLAN = """\
format: 1
plans:
  - ranks: [2, 4]
    topologies: [nvlink]
    plain:
      eager:
        64 KiB: one_shot_push
        1 MiB: two_shot_push
        larger: backend
      registered: {larger: two_shot_pull}
"""
SAVES = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "comments": lambda text: ("# Für die Flotte\n\n" + text.replace("\n", "  # why\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "other spellings": lambda text: (
        text.replace("64MiB", "64 mib")
        .replace("true", '"true"')
        .replace("64 KiB", "65536")
        .replace("1 MiB", "1mib")
        .replace(": 5", ': "5.0"')
        .encode()
    ),
}


def saved(tmp_path, content, name="my file.yaml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_files_as_people_save_them(tmp_path, save):
    assert Config.from_file(saved(tmp_path, save(CONFIG))) == Config(
        timeout_s=5, workspace_bytes=64 << 20, deterministic=True
    )
    rules = Plan.from_file(saved(tmp_path, save(PLAN)), 4, "nvlink").rules
    assert rules["fused", "graph"] == (
        (64 << 10, "one_shot_push"),
        (1 << 20, "two_shot_push"),
        (math.inf, "backend"),
    )
    assert rules["fused", "registered"] == ((math.inf, "two_shot_pull"),)
    assert rules["moe", "graph"] == rules["fused", "graph"]


@pytest.mark.parametrize("indent", ["", "  ", "\t"])
def test_json_is_read_too(tmp_path, indent):
    text = f'{{\n{indent}"timeout_s": 5e-1,\n{indent}"tune": false\n}}'
    assert Config.from_file(saved(tmp_path, text.encode("utf-8-sig"), "a.json")) == Config(
        timeout_s=0.5, tune=False
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeout: 5", "unknown key 'timeout'; the keys are timeout_s, deterministic"),
        ("transport: nvlink", "transport: Input should be 'auto', 'fabric', 'vmm', 'ipc' or 'none'"),
        ("timeout_s: -1", "timeout_s: Input should be greater than 0"),
        ("timeout_s: .nan", "timeout_s"),
        ("workspace_bytes: lots", "workspace_bytes"),
        ("workspace_bytes: 64", "workspace_bytes: .* 1 MiB"),
        ("tune: true\ntune: false", "tune.* twice"),
        ("- 1", "valid dictionary"),
        ("a: [", "my file.yaml"),
        pytest.param("#" * (1 << 20) + "\n", "larger than the limit of 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Config.from_file(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("format: 1", "format: 2", "format: Input should be 1"),
        ("two_shot_push", "ring", "unknown strategy 'ring'; the strategies are one_shot_push"),
        ("64 KiB", "small", "'small' is not a size"),
        ("1 MiB", "65536", "two lines have this size"),
        ("1 MiB", "64 KiB", "64 KiB.* twice"),
        ("larger: backend", "2 MiB: backend", "one line for 'larger'"),
        ("registered", "captured", "unknown key 'captured'; the keys are eager, graph, registered"),
        ("[2, 4]", "[2]", "no plan is for 4 ranks on the topology 'nvlink'"),
    ],
)
def test_a_bad_plan_names_the_cause(tmp_path, right, wrong, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_file(saved(tmp_path, PLAN.replace(right, wrong)), 4, "nvlink")


@pytest.mark.parametrize("topology", ["nvlink", "pcie", "shared"])
@pytest.mark.parametrize("world", range(2, 9))
def test_the_built_in_plan_covers_every_group_and_survives_a_round_trip(tmp_path, world, topology):
    plan = Plan.built_in(world, topology)
    assert plan.preferences("plain", "eager", 8192)[0] == "one_shot_push"
    assert plan.preferences("fused", "graph", 1 << 20)[0] == (
        "one_shot_push" if world == 2 else "two_shot_push"
    )
    assert plan.preferences("plain", "eager", 1 << 30)[0] == "backend"
    assert Plan.from_file(saved(tmp_path, plan.to_yaml()), world, topology) == plan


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
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    elif flaw == "under a file":
        folder = folder / "k" / "c"
    else:
        (folder / "k").unlink()
        (folder / "k").mkdir()
    cache = Cache(folder)
    assert [cache.read_or_make("k", lambda: b"fresh") for _ in range(2)] == [b"fresh"] * 2
    assert len([record for record in caplog.records if "cannot use its cache" in record.message]) == 1
