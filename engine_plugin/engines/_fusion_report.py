"""How many of the allreduces in one forward pass are fused, and why the rest are not."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class FusionReport:
    """`unfused` counts the plain allreduces by reason. A reason also says what the user can do about it."""

    fused: int
    unfused: Mapping[str, int]

    @classmethod
    def of(cls, reasons: Iterable[str | None]) -> Self:
        """From each allreduce's reason, which is None if it is fused."""
        counts = Counter(reasons)
        return cls(counts[None], {reason: count for reason, count in counts.items() if reason is not None})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(values["fused"], values["unfused"])

    @property
    def total(self) -> int:
        return self.fused + sum(self.unfused.values())

    def to_dict(self) -> dict[str, Any]:
        """What a worker's statistics hold under "fusion"."""
        return {"allreduces": self.total, "fused": self.fused, "unfused": dict(self.unfused)}

    def lines(self) -> list[str]:
        """For the log: the total, then one line for each reason."""
        return [
            f"tpfuse: {self.fused} of {self.total} allreduces are fused",
            *(f"tpfuse: {count} not fused: {reason}" for reason, count in self.unfused.items()),
        ]
