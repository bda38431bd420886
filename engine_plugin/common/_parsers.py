"""YAML and JSON, with limits that keep the refusal of a wrong file quick."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import yaml

from engine_plugin.common._values import DOTTED_THOUSANDS, LONGEST_NUMBER, shown

try:
    from yaml import CSafeLoader as SafeLoader
except ImportError:  # PyYAML was built without libyaml.
    from yaml import SafeLoader  # type: ignore[assignment]

# A plan is 6 levels deep, and 1 MiB of plans has about 100,000 values.
MOST_LEVELS = 32
MOST_VALUES = 150_000

_JSON_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{},:]')


def parse_json(text: str) -> Any:
    levels = values = 0
    for match in _JSON_STRUCTURE.finditer(text):
        levels += (match[0] in "[{") - (match[0] in "]}")
        values += match[0] in "[{,:"
        _require_within_limits(levels, values)
    return json.loads(text, object_pairs_hook=_json_object)


def parse_yaml(text: str) -> Any:
    try:
        _check_events(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # libyaml does not show the line, where a tab is often the cause.
        index = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[index : index + 1])
        begun = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{begun})" if error.context else ""
        raise ValueError(f"line {index + 1}, {shown(line)}: {error.problem}{context}") from None


def _check_events(text: str) -> None:
    """Check the limits before any value is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []  # each unfinished collection's anchor, and the count before it
    sizes: dict[str | None, int] = {}  # by anchor
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MOST_VALUES  # An alias inside its own anchor has no end.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.NodeEvent):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        _require_within_limits(len(opened), values)


def _require_within_limits(levels: int, values: int) -> None:
    if levels > MOST_LEVELS:
        raise ValueError(f"nested deeper than the limit of {MOST_LEVELS} levels")
    if values > MOST_VALUES:
        raise ValueError(f"more than the limit of {MOST_VALUES:,} values, with any aliases expanded")


def _require_distinct(keys: Iterable[Any]) -> None:
    """Both parsers would let the last of two equal keys win, and say nothing."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {shown(key)} is given twice")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _require_distinct(key for key, _ in pairs)
    return dict(pairs)


class _Loader(SafeLoader):
    """YAML 1.1 reads 010 as 8, 1:30 as 90 and `no` as false. Here only an option's type decides."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node not in self._checked:  # Afterwards it also holds the merged keys, which it may override.
            self._checked.add(node)
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _require_distinct(self._key(key) for key in keys)
        super().flatten_mapping(node)

    def _key(self, node: yaml.ScalarNode) -> Any:
        """1024, 0x400 and 1024.0 are one key."""
        return self.construct_object(node) if node.tag.endswith((":int", ":float")) else node.value

    def _text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def _integer(self, node: yaml.ScalarNode) -> int | str:
        text = self._text(node)
        if ":" in text or len(text) > LONGEST_NUMBER:
            return text
        return int(text.replace("_", ""), 0 if "x" in text or "b" in text else 10)

    def _float(self, node: yaml.ScalarNode) -> float | str:
        text = self._text(node)
        is_plain = text.strip("_") and ":" not in text and not DOTTED_THOUSANDS.fullmatch(text)
        return self.construct_yaml_float(node) if is_plain else text

    def _boolean(self, node: yaml.ScalarNode) -> bool | str:
        text = self._text(node)
        return {"true": True, "false": False}.get(text.lower(), text)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader._integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader._float)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader._boolean)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader._text)
