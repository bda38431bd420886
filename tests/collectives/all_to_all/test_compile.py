"""The kernels compile for every architecture, and the PTX has the scopes that the protocol needs."""

import itertools
import re

import pytest
import torch

from engine_plugin.collectives.all_to_all._kernel import AllToAllSpec
from engine_plugin.jit import _nvrtc
from tests.support.cases import BF16, FP16, FP32


@pytest.mark.parametrize(
    ("arch", "world", "coded"), [(80, 2, BF16), (90, 8, FP16), (100, 3, FP32), (103, 4, BF16), (120, 7, FP16)]
)
def test_nvrtc_compiles_the_push_kernels(arch, world, coded):
    for spec in AllToAllSpec(world, None), AllToAllSpec(world, coded):
        binary = _nvrtc.compile_kernel(spec.kernel().code, arch)
        assert binary.startswith(b"\x7fELF") and spec.kernel().name.encode() in binary


@pytest.mark.parametrize("coded", [None, BF16])
def test_scopes_and_order(coded):
    text = _nvrtc.compile_kernel(AllToAllSpec(4, coded).kernel().code, 90, "PTX").decode()
    found = re.findall(r"(?<![\w.%$])(?:ld|st|atom|red|griddepcontrol|barrier)\.[\w.:]+|%globaltimer", text)
    protocol = [
        "griddepcontrol.wait",
        "st.relaxed.sys.global.v4.u32",
        "barrier.red.or.pred",
        "st.release.sys.global.u64",
        "ld.acquire.sys.global.u64",
        "barrier.red.or.pred",
        "ld.relaxed.sys.global.v4.u32",
    ]
    steps = [name for name, _ in itertools.groupby(name for name in found if name in protocol)]
    remaining = iter(steps)
    assert all(step in remaining for step in protocol), steps
    assert "%globaltimer" in found and "griddepcontrol.launch_dependents" not in found
    assert not [name for name in found if ".nc" in name or ".volatile" in name or ".local" in name]
    assert all(".param" in name for name in found[: found.index("griddepcontrol.wait")])


@pytest.mark.parametrize(
    ("arch", "dtype", "packs", "fp8"),
    [
        (80, BF16, True, True),
        (90, FP16, False, True),
        (100, torch.int16, True, False),
        (120, FP32, False, True),
    ],
    ids=str,
)
def test_triton_compiles_the_pack_kernels(arch, dtype, packs, fp8, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from engine_plugin.collectives.all_to_all._triton import launch_arguments, move_rows

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, wire = torch.empty(2, 3, 4, 96, dtype=dtype), torch.empty(24, 100 if fp8 else 192, dtype=torch.uint8)
    arguments, constants = launch_arguments(x, wire, torch.empty(1, dtype=torch.int32), 2, packs, fp8)
    signature = dict(zip(move_rows.arg_names, map(mangle_type, arguments), strict=False))
    prologue = triton.compiler.ASTSource(
        move_rows, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    compiled = triton.compile(prologue, target=GPUTarget("cuda", arch, 32))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    # An approximate quotient, or a fused product, would give other bits than the push kernel's.
    assert not re.search(r"\b(div\.(full|approx)|rcp\.approx|fma\.rn\.f32)", compiled.asm["ptx"])
