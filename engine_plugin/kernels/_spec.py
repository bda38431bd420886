"""What names one compiled kernel, and the few lines of C++ that instantiate it."""

from typing import NamedTuple

import torch

from engine_plugin._formats import SCALE_TILE_ROWS

PACK_BYTES = 16
WARP = 32
DTYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}


class SourceSpec(NamedTuple):
    kind: str = "tensor"  # or "moe_finalize", or "moe_reduce"
    top_k: int = 0
    wide_index: bool = False
    weights: torch.dtype | None = None
    shared: bool = False


class SinkSpec(NamedTuple):
    outputs: frozenset[str] = frozenset({"sum"})  # of "sum", "residual", "norm" and "quant"
    bias: bool = False
    pre_weight: torch.dtype | None = None
    residual: bool = False
    weight: torch.dtype | None = None
    quant: str = ""
    layout: str = ""

    @property
    def normalizes(self) -> bool:
        return self.weight is not None or self.pre_weight is not None


class Signature(NamedTuple):
    """All that a call fixes at compile time. The token count is not part of it."""

    dtype: torch.dtype
    hidden: int = 0  # 0 for a plain allreduce, which sees no rows
    source: SourceSpec = SourceSpec()
    sink: SinkSpec = SinkSpec()

    @property
    def row_packs(self) -> int:
        return self.hidden * self.dtype.itemsize // PACK_BYTES


class Geometry(NamedTuple):
    threads: int  # a block
    packs: int  # a thread
    team: int  # blocks a row
    blocks_per_sm: int  # the compiler holds registers down so that this many fit
    loops: bool  # over rows; if not, a launch has a team for every row, and a shorter critical path
    steward: bool = False  # an extra warp a block keeps the books (csrc/call.cuh)

    @property
    def block(self) -> int:
        return self.threads + self.steward * WARP


class KernelSpec(NamedTuple):
    signature: Signature
    exchange: str  # a header in csrc/exchange/
    world: int
    geometry: Geometry
    codec: str = ""  # of the compressed exchange

    @property
    def row_packs(self) -> int:
        return self.signature.row_packs or self.geometry.threads * self.geometry.packs

    @property
    def cluster(self) -> int:
        """Only a norm makes the blocks of a team talk to each other."""
        return self.geometry.team if self.signature.sink.normalizes else 1

    @property
    def name(self) -> str:
        dtype, _, source, sink = self.signature
        stages = [
            "" if source.kind == "tensor" else source.kind,
            "local" if self.exchange == "none" else self.exchange,
            self.codec,
            "norm" if sink.normalizes else "",
            sink.quant,
        ]
        return "_".join(["tpfuse", *filter(None, stages), DTYPES[dtype].lower()])

    def code(self) -> str:
        (dtype, hidden, source, sink), geometry = self.signature, self.geometry
        types = {
            "Dtype": dtype,
            "ExpertWeight": source.weights,
            "PreWeight": sink.pre_weight,
            "Weight": sink.weight,
        }
        numbers = {
            "World": self.world,
            "Hidden": hidden,
            "Threads": geometry.threads,
            "Packs": geometry.packs,
            "BlocksPerRow": geometry.team,
            "TopK": source.top_k,
            "ScaleTileRows": SCALE_TILE_ROWS.get(sink.layout, 1),
        }
        switches = {
            "Loops": geometry.loops,
            "ControlWarp": geometry.steward,
            "Cluster": self.cluster > 1,
            "WideIndex": source.wide_index,
            "Weighted": source.weights is not None,
            "PackedScales": sink.layout == "ue8m0",
            "Shared": source.shared,
            "Bias": sink.bias,
            "PreNorm": sink.pre_weight is not None,
            "Residual": sink.residual,
            **{f"Writes{output.title()}": output in sink.outputs for output in ("sum", "residual", "norm")},
        }
        quant = _class_name(sink.quant or "none")
        exchange = "NoExchange" if self.exchange == "none" else _class_name(self.exchange)
        cluster = f"CLUSTER_OF({self.cluster})" if self.cluster > 1 else ""
        lines = [
            f"#include <exchange/{self.exchange}.cuh>",
            "#include <kernel.cuh>",
            "namespace tpfuse {",
            "namespace {",
            "struct Spec {",
            *(f"  using {name} = {DTYPES[value or dtype]};" for name, value in types.items()),
            *([f"  using Codec = {self.codec.title()}Codec;"] if self.codec else []),
            *(f"  static constexpr u32 k{name} = {value};" for name, value in numbers.items()),
            *(f"  static constexpr bool k{name} = {str(value).lower()};" for name, value in switches.items()),
            f"  static constexpr Quant kQuant = Quant::k{quant};",
            "};",
            "}",
            f"KERNEL({self.name}, Params, {geometry.block}, {geometry.blocks_per_sm}, {cluster}) {{",
            f"  collective<Spec, {_class_name(source.kind)}Prologue<Spec>, {exchange}<Spec>>(params);",
            "}",
            "}",
        ]
        return "\n".join(lines) + "\n"


def _class_name(snake_case: str) -> str:
    return snake_case.title().replace("_", "")
