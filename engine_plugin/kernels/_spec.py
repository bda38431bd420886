"""What names one compiled kernel, and the few lines of C++ that instantiate it."""

from typing import NamedTuple

import torch

from engine_plugin._formats import SCALE_TILE_ROWS

PACK_BYTES = 16
WARP = 32
DTYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}


class PrologueSpec(NamedTuple):
    kind: str = "tensor"  # or "moe_finalize", or "moe_reduce"
    top_k: int = 0
    wide_index: bool = False
    weights: torch.dtype | None = None
    shared: bool = False


class EpilogueSpec(NamedTuple):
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
    prologue: PrologueSpec = PrologueSpec()
    epilogue: EpilogueSpec = EpilogueSpec()

    @property
    def row_packs(self) -> int:
        return self.hidden * self.dtype.itemsize // PACK_BYTES


class LaunchConfig(NamedTuple):
    threads: int  # per block
    packs: int  # per thread
    blocks_per_row: int
    blocks_per_sm: int  # the compiler holds registers down so that this many fit
    loops: bool  # over rows; if not, each row has blocks of its own, and the critical path is shorter
    control_warp: bool = False  # an extra warp per block exchanges headers and counts (csrc/call.cuh)

    @property
    def block(self) -> int:
        return self.threads + self.control_warp * WARP


class KernelSpec(NamedTuple):
    signature: Signature
    exchange: str  # a header in csrc/exchange/
    world: int
    launch_config: LaunchConfig
    codec: str = ""  # of the compressed exchange

    @property
    def row_packs(self) -> int:
        return self.signature.row_packs or self.launch_config.threads * self.launch_config.packs

    @property
    def cluster(self) -> int:
        """Only a norm makes the blocks of a row exchange data."""
        return self.launch_config.blocks_per_row if self.signature.epilogue.normalizes else 1

    @property
    def name(self) -> str:
        dtype, _, prologue, epilogue = self.signature
        stages = [
            "" if prologue.kind == "tensor" else prologue.kind,
            "local" if self.exchange == "none" else self.exchange,
            self.codec,
            "norm" if epilogue.normalizes else "",
            epilogue.quant,
        ]
        return "_".join(["tpfuse", *filter(None, stages), DTYPES[dtype].lower()])

    def code(self) -> str:
        (dtype, hidden, prologue, epilogue), launch_config = self.signature, self.launch_config
        types = {
            "Dtype": dtype,
            "ExpertWeight": prologue.weights,
            "PreWeight": epilogue.pre_weight,
            "Weight": epilogue.weight,
        }
        numbers = {
            "World": self.world,
            "Hidden": hidden,
            "Threads": launch_config.threads,
            "Packs": launch_config.packs,
            "BlocksPerRow": launch_config.blocks_per_row,
            "TopK": prologue.top_k,
            "ScaleTileRows": SCALE_TILE_ROWS.get(epilogue.layout, 1),
        }
        switches = {
            "Loops": launch_config.loops,
            "ControlWarp": launch_config.control_warp,
            "Cluster": self.cluster > 1,
            "WideIndex": prologue.wide_index,
            "Weighted": prologue.weights is not None,
            "PackedScales": epilogue.layout == "ue8m0",
            "Shared": prologue.shared,
            "Bias": epilogue.bias,
            "PreNorm": epilogue.pre_weight is not None,
            "Residual": epilogue.residual,
            **{
                f"Writes{output.title()}": output in epilogue.outputs
                for output in ("sum", "residual", "norm")
            },
        }
        quant = _class_name(epilogue.quant or "none")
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
            f"KERNEL({self.name}, Params, {launch_config.block}, {launch_config.blocks_per_sm}, {cluster}) {{",
            f"  collective<Spec, {_class_name(prologue.kind)}Prologue<Spec>, {exchange}<Spec>>(params);",
            "}",
            "}",
        ]
        return "\n".join(lines) + "\n"


def _class_name(snake_case: str) -> str:
    return snake_case.title().replace("_", "")
