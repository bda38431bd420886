"""Config and plan files as people save them."""

import dataclasses
import json
import math
import pwd
import re
from pathlib import Path

import numpy
import pydantic
import pytest
import torch

from engine_plugin import Config
from engine_plugin.common._files import cache_folder
from engine_plugin.tuning._plan import DEFAULT_PREFETCH_BYTES, Plan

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
        ("transport: nvlink", "transport: Input should be 'auto', 'fabric', 'vmm', 'ipc', 'host' or 'none'"),
        ("timeout_s: -1", "timeout_s: Input should be greater than 0"),
        ("timeout_s: .nan", "timeout_s"),
        ("workspace_bytes: lots", "workspace_bytes"),
        ("workspace_bytes: 64", "workspace_bytes: .* 1 MiB"),
        ("tune: true\ntune: false", "tune.* twice"),
        ("- 1", "valid dictionary"),
        ("a: [", "my file.yaml"),
        ("tune: no\n\tnvtx: yes", r"line 2, '\\tnvtx: yes'"),
        ("!!set a: 1", "line 1, '!!set a: 1'"),
        ("tune: !!bool maybe", "tune: .*'maybe'"),
        pytest.param("#" * (1 << 20) + "\n", "larger than the limit of 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Config.from_file(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("format: 1", "format: 3", "format: Input should be 1 or 2"),
        ("    plain:", "    prefetch_bytes: 0\n    plain:", "prefetch_bytes needs format: 2"),
        ("    plain:", "    prefetch_bytes: 2 GiB\n    plain:", "prefetch_bytes: Input should be less"),
        ("    plain:", "    epilogues: {fused+fp9: {eager: {larger: backend}}}\n    plain:", "not 'fused"),
        ("    plain:", "    epilogues: {moe: {eager: {larger: backend}}}\n    plain:", "not 'moe'"),
        ("two_shot_push", "ring", "unknown strategy 'ring'; the strategies are one_shot_push"),
        ("64 KiB", "small", "'small' is not a size"),
        ("1 MiB", "65536", "two lines have this size"),
        ("1 MiB", "64 KiB", "64 KiB.* twice"),
        ("larger: backend", "2 MiB: backend", "one line for 'larger'"),
        ("registered", "captured", "unknown key 'captured'; the keys are eager, graph, registered"),
        ("64 KiB", "65,536 B or so", "'65,536 B or so' is not a size"),
        ("64 KiB", "64*1024", r"'64\*1024' is not a size"),
        ("64 KiB", "64 KiB - 128 KiB", "'64 KiB - 128 KiB' is not a size"),
        ("64 KiB", "true", "True is not a size"),
        ("64 KiB", "1:00", "'1:00' is not a size"),
        ("64 KiB:", "1024: backend\n        0x400:", "1024 is given twice"),
        ("two_shot_push", "[two_shot_push]", r"unknown strategy \['two_shot_push'\]"),
        ("format: 1", "format: true", "format: expected a number, not True"),
        ("[2, 4]", "[yes, 4]", "ranks.0: .*'yes'"),
        ("[2, 4]", "[true, 4]", "ranks.0: expected a number, not True"),
        ("[2, 4]", "[2 -4, 4]", "ranks.0: .*'2 -4'"),
        ("[2, 4]", "[-2, 4]", "ranks.0: .*greater than 0"),
        ("[2, 4]", "", "ranks: expected a list of rank counts"),
        ("[2, 4]", "[2]", "no plan is for 4 ranks on the topology 'nvlink'"),
    ],
)
def test_a_bad_plan_names_the_cause(tmp_path, right, wrong, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_file(saved(tmp_path, PLAN.replace(right, wrong)), 4, "nvlink")


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("64 KiB", "64Ki"),
        ("64 KiB", "65,536"),
        ("64 KiB", "065536"),
        ("1 MiB", "1.048576e6"),
        ("[2, 4]", "4"),
        ("[2, 4]", "Any"),
        ("[nvlink]", "NVLink"),
        ("larger: backend", "Larger: Backend"),
        ("format: 1", 'format: "1"'),
    ],
)
def test_a_plan_in_other_spellings(tmp_path, clean, typed):
    expected = Plan.from_file(saved(tmp_path, PLAN), 4, "nvlink")
    assert Plan.from_file(saved(tmp_path, PLAN.replace(clean, typed)), 4, "nvlink") == expected


def test_format_2_adds_the_prefetch_amount_and_tables_for_epilogues(tmp_path):
    added = "    prefetch_bytes: 3 MiB\n    epilogues:\n      Fused+NVFP4: {eager: {larger: one_shot_pull}}\n"
    old = Plan.from_file(saved(tmp_path, PLAN), 4, "nvlink")
    new = Plan.from_file(saved(tmp_path, PLAN.replace("format: 1", "format: 2") + added), 4, "nvlink")
    assert (old.prefetch_bytes, new.prefetch_bytes) == (DEFAULT_PREFETCH_BYTES, 3 << 20)
    assert old.rules.items() < new.rules.items()
    chosen = [plan.preferences("fused+nvfp4", "graph", 1)[0] for plan in (old, new)]
    assert chosen == ["one_shot_push", "one_shot_pull"]
    assert len({old.hash, new.hash, dataclasses.replace(old, prefetch_bytes=0).hash}) == 3


def test_a_plan_may_share_and_override_tables(tmp_path):
    text = PLAN.replace("eager:", "eager: &eager").replace("{larger", "&registered {<<: *eager, larger")
    text += "    moe: {<<: {eager: {<<: *registered, 1 MiB: backend}}}\n"
    rules = Plan.from_file(saved(tmp_path, text), 4, "nvlink").rules
    assert [name for _, name in rules["moe", "eager"]] == ["one_shot_push", "backend", "two_shot_pull"]


def test_a_plan_file_of_the_largest_size_opens_whole(tmp_path):
    head, entry = PLAN.split("plans:\n")
    others = entry.replace("[2, 4]", "[3]") * ((1 << 20) // len(entry) - 2)
    path = saved(tmp_path, f"{head}plans:\n{others}{entry}")
    assert Plan.from_file(path, 4, "nvlink").preferences("plain", "eager", 1)[0] == "one_shot_push"


def ways_to_give(tmp_path, key, text):
    """The same text in a YAML file, in a JSON file and in Python."""
    return [
        lambda: Config.from_file(saved(tmp_path, f"{key}: {text}")),
        lambda: Config.from_file(saved(tmp_path, json.dumps({key: text}), "a.json")),
        lambda: Config(**{key: text}),
    ]


SIZES = {
    "1,048,576": 1 << 20,
    "1_048_576": 1 << 20,
    "1048576.0": 1 << 20,
    "01000000": 10**6,
    "1e6": 10**6,
    "1.5E+6": 1_500_000,
    "64Mi": 64 << 20,
    "1Gi": 1 << 30,
    "64 MB": 64 * 10**6,
    "64mb": 64 * 10**6,
    "4.1 MB": 4_100_000,
    ".5 MiB": 1 << 19,
    "0.1 MiB": 104_857,
    "8 Mbit": 10**6,
    "512 bytes": 512,
    "0": 0,
}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("compression_min_bytes", *pair) for pair in SIZES.items()],
        ("workspace_bytes", "64Mi", 64 << 20),
        ("timeout_s", "030", 30),
        ("timeout_s", "1e2", 100),
        ("timeout_s", "30s", 30),
        ("max_sms", "016", 16),
        ("max_sms", "all", None),
        ("tune", "off", False),
        ("nvtx", "Yes", True),
        ("compression", "FP8", "fp8"),
        ("transport", "None", "none"),
        ("cache_dir", "~/cache", Path("/home/ada/cache")),
        ("plan", "~/plan.yaml", Path("/home/ada/plan.yaml")),
        ("cache_dir", "~root/cache", Path(pwd.getpwnam("root").pw_dir, "cache")),
        ("cache_dir", "2026-01-31", Path("2026-01-31")),
        ("cache_dir", "a $b/c~", Path("a $b/c~")),
        ("plan", "plans/a.yaml", Path("plans/a.yaml")),
    ],
)
def test_a_value_is_read_as_typed(tmp_path, monkeypatch, key, text, value):
    monkeypatch.setenv("HOME", "/home/ada")
    for give in ways_to_give(tmp_path, key, text):
        config = give()
        assert (getattr(config, key), config.model_fields_set) == (value, {key})


NOT_SIZES = (
    *("4*1024*1024", "1 << 20", "1 048 576", "1.048.576", "1,5 MiB", "1,024 KiB", "10,48,576", "64.000"),
    *("2^20", "1 MiB 512 KiB", "64 MiB per rank", "1-2 MiB", "64MiB/s", "50%", "1:30"),
    *("1.5", "0.5 B", "0.0001 KiB", "3 bit", "-1", "-1 MiB", "1e999999999", "yes", "off", "MiB"),
)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *[("compression_min_bytes", text) for text in NOT_SIZES],
        ("workspace_bytes", "64 MiB x 2"),
        *[("timeout_s", text) for text in ("yes", "on", "1:30", "1:30.5", "1,5", "5m", "500ms")],
        *[("max_sms", text) for text in ("yes", "1:00", "8.5", "50%")],
        ("compression", "off"),
        *[("cache_dir", text) for text in ("none", "off", "~no-such-user/a", "$HOME/a", "/a/x-${USER}")],
        ("plan", "None"),
    ],
)
def test_a_value_that_cannot_be_read_whole_is_named(tmp_path, key, text):
    for give in ways_to_give(tmp_path, key, text):
        with pytest.raises(ValueError, match=rf"(?s){key}.*{re.escape(text)}"):
            give()


@pytest.mark.parametrize("key", ["timeout_s", "max_sms", "compression_min_bytes"])
@pytest.mark.parametrize("value", [True, numpy.True_, torch.tensor(True)], ids=["Python", "NumPy", "torch"])
def test_true_is_no_number(key, value):
    with pytest.raises(ValueError, match=rf"(?s){key}.*True"):
        Config(**{key: value})


def test_numbers_of_other_types_are_read(tmp_path):
    config = Config(timeout_s=numpy.float32(2), max_sms=numpy.int64(8), workspace_bytes=numpy.int64(1 << 21))
    assert config == Config(timeout_s=2, max_sms=8, workspace_bytes=2.0**21)
    assert config == Config.from_file(
        saved(tmp_path, "{timeout_s: 2., max_sms: 0b1000, workspace_bytes: 0x200000}")
    )
    assert type(config.workspace_bytes) is pydantic.ByteSize


def test_a_size_with_half_a_unit_is_decimal_and_says_so(caplog):
    assert Config(workspace_bytes="64MB") == Config(workspace_bytes=64 * 10**6) and not caplog.text
    assert Config(workspace_bytes="64M").workspace_bytes == 64 * 10**6
    assert "'64M' as 64000000 bytes" in caplog.text


@pytest.mark.parametrize(("text", "size"), [("64Mb", 64 * 10**6), ("64 Mib", 64 << 20)])
def test_a_lower_case_b_is_bytes_as_in_stored_files_and_says_so(caplog, text, size):
    assert Config(workspace_bytes=text).workspace_bytes == size
    assert f"{text!r} as {size} bytes" in caplog.text


@pytest.mark.parametrize("key", ["cache_dir", "plan"])
@pytest.mark.parametrize("text", ["", " ", "a\0b"])
def test_an_empty_path_is_not_the_working_folder(key, text):
    with pytest.raises(ValueError, match=rf"(?s){key}.*is not a path"):
        Config(**{key: text})


@pytest.mark.parametrize("name", ["off", "~", "~nobody-at-all", "$HOME"])
def test_a_folder_with_an_odd_name_can_be_named_and_passed_on(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    config = Config(cache_dir=f"./{name}")
    assert config.cache_dir.samefile(tmp_path / name)
    assert Config(**config.model_dump(mode="json")) == config


def test_the_home_folder_in_a_files_name_and_in_the_cache_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TPFUSE_CACHE_DIR", "~/cache")
    saved(tmp_path, "tune: false", "a.yaml")
    assert Config.from_file("~/a.yaml") == Config(tune=False)
    assert cache_folder(None) == tmp_path / "cache"
    assert Config(cache_dir=Path("~/b")).cache_dir == tmp_path / "b"


@pytest.mark.parametrize("text", ["$HOME/cache", "~no-such-user/cache", "off"])
def test_a_bad_cache_variable_is_named_before_any_set_up(monkeypatch, text):
    monkeypatch.setenv("TPFUSE_CACHE_DIR", text)
    with pytest.raises(ValueError, match=f"TPFUSE_CACHE_DIR.*{re.escape(text)}"):
        Config()
    assert Config(cache_dir="/a").cache_dir == Path("/a")


def test_a_missing_file_is_named_with_the_folder_that_was_searched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        ValueError, match=f"plan.yaml: No such file .* working folder {re.escape(str(tmp_path))}"
    ):
        Plan.from_file("plan.yaml", 2, "nvlink")


def alias_bomb(level):
    lines = [f"a{i + 1}: &a{i + 1} {level.format(', '.join([f'*a{i}'] * 9))}" for i in range(6)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


DEEP, MANY = "nested deeper than the limit of 32 levels", "more than the limit of 150,000 values"
OVERSIZED = {
    "flow list": ("a.yaml", "[" + "1," * 500_000 + "1]", MANY),
    "block list": ("a.yaml", "- 1\n" * 250_000, MANY),
    "JSON list": ("a.json", "[" + "1," * 500_000 + "1]", MANY),
    "deep lists": ("a.yaml", "[" * 100 + "]" * 100, DEEP),
    "lists past libyaml's own limit": ("a.yaml", "[" * 20_000, f"{DEEP}|maximum nesting depth"),
    "deep blocks": ("a.yaml", "- " * 20_000, DEEP),
    "deep JSON": ("a.json", '{"a":' * 20_000, DEEP),
    "aliases": ("a.yaml", alias_bomb("[{}]"), MANY),
    "merges": ("a.yaml", alias_bomb("{{<<: [{}]}}"), MANY),
    "alias of itself": ("a.yaml", "plan: &a [*a]", MANY),
    "base 60": ("a.yaml", "timeout_s: 1" + ":1" * 50_000, "timeout_s: .*'1:1:1"),
    "long number": ("a.yaml", "workspace_bytes: 0x" + "f" * 50_000, "workspace_bytes: '0xff.* not a size"),
    "long key": ("a.json", json.dumps({"[" * 50_000: 1}), r"unknown key '\[\["),
    "open string": ("a.json", '"' + '\\"' * 400_000, "Unterminated string"),
}


@pytest.mark.parametrize(("name", "text", "cause"), OVERSIZED.values(), ids=OVERSIZED)
def test_oversized_input_gets_a_short_refusal(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        Config.from_file(saved(tmp_path, text, name))
    assert len(str(refusal.value)) < 1000


def test_only_the_first_of_many_faults_are_listed(tmp_path):
    with pytest.raises(ValueError, match=r"ranks\.9: [^;]*; and 991 more$"):
        Plan.from_file(saved(tmp_path, PLAN.replace("2, 4", "x, " * 1000 + "x")), 4, "nvlink")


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
