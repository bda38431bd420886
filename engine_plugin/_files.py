"""Files: those that users write, those that ship with the package, and the cache folder."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import pydantic
import yaml

LARGEST_FILE_BYTES = 1 << 20

Model = TypeVar("Model", bound=pydantic.BaseModel)


def shipped(folder: str) -> Path:
    """`csrc` or `configs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    beside = package.parent / folder
    return (
        beside
        if (package.parent / "pyproject.toml").exists() and beside.is_dir()
        else package / "_data" / folder
    )


def cache_folder(chosen: Path | None) -> Path:
    return chosen or Path(os.environ.get("TPFUSE_CACHE_DIR") or platformdirs.user_cache_dir("tpfuse"))


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Both parsers would let the last of two equal keys win, and say nothing."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _mapping([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """Parse a YAML file, or JSON if it is so named. Both parsers see to byte-order marks and line endings."""
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
        if len(content) > LARGEST_FILE_BYTES:
            raise ValueError("larger than the limit of 1 MiB")
        if Path(path).suffix.lower() == ".json":
            return json.loads(content, object_pairs_hook=_mapping)
        return yaml.load(content, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from error


def validated(model: type[Model], values: Any, origin: object) -> Model:
    """Validate `values`, or raise a `ValueError` of one line that names each bad key."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problems = [
            ": ".join(
                filter(None, [".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")])
            )
            for item in error.errors()
        ]
        raise ValueError(f"{origin}: {'; '.join(problems)}") from None


class Options(pydantic.BaseModel):
    """An immutable set of named values that answers an unknown name with the known ones."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (unknown := [key for key in values if key not in cls.model_fields]):
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(cls.model_fields)}")
        return values
