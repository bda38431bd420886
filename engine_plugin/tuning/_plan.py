"""Which strategy serves which message size, and the file format that holds it."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml

from engine_plugin.collectives._algorithms import STRATEGIES
from engine_plugin.common._cache import key_of
from engine_plugin.common._files import Options, read_yaml, shipped, validated
from engine_plugin.common._values import byte_size, number, shown, word
from engine_plugin.distributed._topology import Kind, Topology

FORMAT = 1
KINDS = ("plain", "fused", "moe")
# "registered" is a graph whose input the peers read in place; "graph" is any other.
MODES = ("eager", "graph", "registered")

# Pairs of a size and the strategy that serves messages up to it. The last size is infinite.
Rules = tuple[tuple[float, str], ...]

_LARGER = "larger"
_PREAMBLE = """\
# A tpfuse plan. Each line names the strategy for messages up to that size.
# plain: allreduce alone. fused: with a norm. moe: of experts' rows, with or without a norm.
# eager: outside a CUDA graph. registered: in a graph whose input the peers read in place.
# graph: in any other graph.
"""


def place_of(topology: Topology) -> str:
    """What a plan file calls this topology."""
    return "islands" if len(topology.islands) > 1 and max(map(len, topology.islands)) > 1 else topology.kind


def _parse_rules(table: Any) -> Rules:
    if not isinstance(table, dict) or _LARGER not in map(word, table):
        raise ValueError(f"expected sizes with their strategies, and one line for {_LARGER!r}")
    rules: dict[float, str] = {}
    for size, name in table.items():
        strategy = word(name)
        if not isinstance(strategy, str) or strategy not in STRATEGIES:
            raise ValueError(
                f"{shown(size)}: unknown strategy {shown(name)}; the strategies are {', '.join(STRATEGIES)}"
            )
        limit = math.inf if word(size) == _LARGER else byte_size(size)
        if rules.setdefault(limit, strategy) != strategy:
            raise ValueError(f"{size}: two lines have this size")
    return tuple(sorted(rules.items()))


def _listed(value: Any) -> Any:
    """One item needs no brackets."""
    return [value] if isinstance(value, str | int) else value


def _parse_ranks(value: Any) -> Any:
    """None stands for any count."""
    if value is None:
        raise ValueError("expected a list of rank counts, or 'any'")
    return None if word(value) == "any" else _listed(value)


_Table = Annotated[Rules, pydantic.BeforeValidator(_parse_rules)]
_Count = Annotated[pydantic.PositiveInt, pydantic.BeforeValidator(number)]
_Place = Annotated[Literal[Kind, "islands"], pydantic.BeforeValidator(word)]


class _Modes(Options):
    eager: _Table
    graph: _Table | None = None
    registered: _Table | None = None

    def rules(self) -> dict[str, Rules]:
        graph = self.graph or self.eager
        return {"eager": self.eager, "graph": graph, "registered": self.registered or graph}


class _Entry(Options):
    ranks: Annotated[list[_Count] | None, pydantic.BeforeValidator(_parse_ranks)]
    topologies: Annotated[list[_Place], pydantic.BeforeValidator(_listed)]
    plain: _Modes
    fused: _Modes | None = None
    moe: _Modes | None = None


class _File(Options):
    format: Literal[1]
    plans: list[_Entry] = pydantic.Field(fail_fast=True)

    @pydantic.field_validator("format", mode="before")
    @classmethod
    def _read_format(cls, value: Any) -> Any:
        return FORMAT if value == str(FORMAT) else number(value)


@dataclass(frozen=True)
class Plan:
    world: int
    topology: str
    rules: Mapping[tuple[str, str], Rules]  # by kind and mode

    @classmethod
    def built_in(cls, world: int, topology: str) -> Self:
        return cls.from_file(shipped("configs") / "plan.yaml", world, topology)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], world: int, topology: str) -> Self:
        return cls.from_values(read_yaml(path), world, topology, path)

    @classmethod
    def from_values(cls, values: Any, world: int, topology: str, origin: object) -> Self:
        """The first of the file's plans that is for this group."""
        for entry in validated(_File, values, origin).plans:
            if (entry.ranks is None or world in entry.ranks) and topology in entry.topologies:
                fused = entry.fused or entry.plain
                kinds = {"plain": entry.plain, "fused": fused, "moe": entry.moe or fused}
                rules = {(kind, mode): kinds[kind].rules()[mode] for kind, mode in product(KINDS, MODES)}
                return cls(world, topology, rules)
        raise ValueError(f"{origin}: no plan is for {world} ranks on the topology {topology!r}")

    @property
    def hash(self) -> str:
        return key_of(sorted(self.rules.items()))[:8]

    def preferences(self, kind: str, mode: str, nbytes: int) -> list[str]:
        """The plan's choice, then what to try if that cannot serve: smaller sizes' choices, then larger."""
        rules = self.rules[kind, mode]
        names = [name for _, name in rules]
        at = next(index for index, (limit, _) in enumerate(rules) if nbytes <= limit)
        return list(dict.fromkeys([*names[at::-1], *names[at:]]))

    def summary(self) -> str:
        rules = self.rules["plain", "registered"]
        return ", ".join(
            f"{name} to {_size_text(limit)}" if limit < math.inf else f"then {name}" for limit, name in rules
        ).removeprefix("then ")

    def to_yaml(self) -> str:
        entry: dict[str, Any] = {"ranks": [self.world], "topologies": [self.topology]}
        for (kind, mode), rules in self.rules.items():
            entry.setdefault(kind, {})[mode] = {_size_text(limit): name for limit, name in rules}
        return _PREAMBLE + yaml.safe_dump({"format": FORMAT, "plans": [entry]}, sort_keys=False)


def _size_text(limit: float) -> str:
    if limit == math.inf:
        return _LARGER
    unit, name = next(pair for pair in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if limit % pair[0] == 0)
    return f"{int(limit) // unit} {name}"
