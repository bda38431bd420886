"""What only a compiler can get wrong, checked in the machine code of the NVRTC releases that users have.

The emulator replaces ptx.cuh, and PTX can be right where the machine code is not. So each function of
ptx.cuh that takes a guard, a scope or an order is compiled into a small kernel of its own.
"""

import re
from functools import cache

import pytest

from engine_plugin.collectives.all_reduce._launch_configs import size_classes
from engine_plugin.collectives.all_reduce._selftest import NORM_SIGNATURE
from engine_plugin.collectives.all_reduce._spec import EpilogueSpec, KernelSpec, PrologueSpec, Signature
from engine_plugin.collectives.gather_scatter._kernel import shard_specs
from engine_plugin.jit._sources import sources
from tests.support.cases import BF16, EXCHANGES, FP32
from tests.support.machine_code import RELEASES, compile_with, disassemble

PTX = sources()["common/ptx.cuh"].decode()
ARCHS = (90, 100)

# Each call, and the opcodes that it must give, in order. A question mark stands before a conditional one.
PROBES = {
    "sync_threads(64)": "BAR.SYNC.DEFER_BLOCKING",
    "*word = sync_threads_any(64, value)": "BAR.RED.OR.DEFER_BLOCKING",
    "pass_counting_barrier(64, true)": "BAR.SYNC.DEFER_BLOCKING",
    "pass_counting_barrier(64, false)": "BAR.ARV",
    "wait_for_earlier_kernels()": "ACQBULK",
    "let_next_kernel_start()": "PREEXIT",
    "warm_l2(pack, wanted)": "?CCTL.E.PF2",
    "*result = load_once(pack, wanted)": "?LDG.E.EF.128",
    "*result = load_now(pack, wanted)": "?LDG.E.128.STRONG.SM",
    "wide[1] = load_now(wide)": "LDG.E.64.STRONG.SM",
    "*wide = load_now(word)": "LDG.E.STRONG.SM",
    "store(pack, data, wanted)": "?STG.E.128",
    "*result = load_system(pack)": "LDG.E.128.STRONG.SYS",
    "*(WordPair*)result = load_system((WordPair*)pack)": "LDG.E.128.STRONG.SYS",
    "store_system((WordPair*)pack, WordPair{{value, value}}, wanted)": "?STG.E.128.STRONG.SYS",
    "wide[1] = load_system(wide)": "LDG.E.64.STRONG.SYS",
    "*wide = load_system(word)": "LDG.E.STRONG.SYS",
    "*wide = load_system((u16*)word)": "LDG.E.U16.STRONG.SYS",
    "*wide = load_system((u8*)word)": "LDG.E.U8.STRONG.SYS",
    "store_system(pack, data, wanted)": "?STG.E.128.STRONG.SYS",
    "store_system(wide, value, wanted)": "?STG.E.64.STRONG.SYS",
    "store_system(word, value)": "STG.E.STRONG.SYS",
    "store_system((u16*)word, value)": "STG.E.U16.STRONG.SYS",
    "store_system((u8*)word, value)": "STG.E.U8.STRONG.SYS",
    "wide[1] = load_acquire(wide)": "LDG.E.64.STRONG.SYS CCTL.IVALL",
    "store_release(wide, value)": "MEMBAR.ALL.SYS STG.E.64.STRONG.SYS",
    "fence_system()": "MEMBAR.ALL.SYS CCTL.IVALL",
    "multicast_store(pack, data, wanted)": "?STG.E.128.STRONG.SYS",
    # The two architectures have different names for adding 16-bit values in fp32.
    "*result = multicast_sum_bf16(pack)": "LDGMC.E.(F32|HP)ADD.BF16x8.RN.STRONG.SYS",
    "*result = multicast_sum_fp16(pack)": "LDGMC.E.(F32|HP)ADD.F16x8.RN.STRONG.SYS",
    "*result = multicast_sum_fp32(pack)": "LDGMC.E.ADD.F32x4.RN.STRONG.SYS",
    "fence_aliases()": "?MEMBAR.SC.SYS CCTL.IVALL",  # The driver sets a flag that picks the scope.
    "*wide = load_device(word)": "LDG.E.STRONG.GPU",
    "store_device(word, value)": "STG.E.STRONG.GPU",
    "add(wide + threadIdx.x, value)": "REDG.E.ADD.64.STRONG.GPU",
    "*wide = fetch_increment(word)": "ATOMG.E.INC.STRONG.GPU",
    "store_shared(value, value, wanted)": "?STS",
    "mbarrier_init(value)": "SYNCS.EXCH.64",
    "arrive_at_cluster()": "UCGABAR_ARV",
    "wait_for_cluster()": "UCGABAR_WAIT",
    "mbarrier_expect(value, 2)": "SYNCS.ARRIVE.TRANS64",
    "mbarrier_send(value, value + 8, value, wanted)": "?STAS",
    "*word = mbarrier_try_wait(value)": "SYNCS.PHASECHK.TRANS64.TRYWAIT",
}


@cache
def probes(release, arch, ptx=PTX):
    """Each probe's instructions. Its guard differs from thread to thread, as in the kernels."""
    kernels = [
        f'extern "C" __global__ void __cluster_dims__(2) probe{number}'
        "(Pack* pack, Pack* result, u64* wide, u32* word, Pack data, u32 value) {"
        f"const bool wanted = threadIdx.x < value; {call}; }}"
        for number, call in enumerate(PROBES)
    ]
    code = "\n".join(
        ["#include <common/ptx.cuh>", "using namespace tpfuse;", "using namespace tpfuse::ptx;", *kernels]
    )
    found = disassemble(compile_with(release, code, arch, {"common/ptx.cuh": ptx.encode()}))
    return {call: found[f"probe{number}"] for number, call in enumerate(PROBES)}


def miscompiled(release, arch, ptx=PTX):
    def gives(instructions, opcodes):
        rest = iter(instructions)
        return all(
            any(
                re.fullmatch(opcode.removeprefix("?"), each.opcode)
                and each.is_conditional == (opcode[0] == "?")
                for each in rest
            )
            for opcode in opcodes.split()
        )

    return [call for call, found in probes(release, arch, ptx).items() if not gives(found, PROBES[call])]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("release", RELEASES)
def test_guards_scopes_and_orders_reach_the_machine_code(release, arch):
    assert miscompiled(release, arch) == []


def test_every_function_with_a_guard_a_scope_or_an_order_has_a_probe():
    marks = r"\bwanted\b|\.(relaxed|acquire|release|weak|acq_rel)\b|\b(fence|m?barrier|griddepcontrol)\."
    bodies = re.split(r"\n\s*DEVICE ", re.sub(r"//.*", "", PTX))[1:]
    names = {re.search(r"(\w+)\(", body)[1] for body in bodies if re.search(marks, body)}
    names = names - {"name"} | set(re.findall(r"^MULTICAST_SUM\((\w+)", PTX, re.MULTILINE))
    assert names == {re.search(r"(\w+)\(", call)[1] for call in PROBES}


def spills(release, spec, arch):
    (kernel,) = disassemble(compile_with(release, spec.kernel().code, arch)).values()
    return [each for each in kernel if each.opcode.startswith(("STL", "LDL"))]


@pytest.mark.parametrize(("arch", "world"), [(80, 8), (89, 2), (90, 4), (120, 3)])
def test_the_kernels_for_host_memory_compile_and_spill_nothing(arch, world):
    specs = shard_specs(world, in_host_memory=True)[world % 3 : 4 : 3]
    for turn, exchange in enumerate(EXCHANGES, world):
        signature = (NORM_SIGNATURE._replace(hidden=4096), Signature(BF16))[turn // 2 % 2]
        config = size_classes(signature, exchange, arch >= 90, in_host_memory=True)[0].launch_config
        specs.append(KernelSpec(signature, exchange, world, config, in_host_memory=True))
    for spec in specs:
        assert not spills("13.0", spec, arch), spec


QUANTIZED = EpilogueSpec(frozenset({"residual", "quant"}), residual=True, weight=BF16)
# As in Granite, Gemma 4, OLMo 2 and gpt-oss.
WIDER_EPILOGUES = [
    Signature(BF16, 4096, epilogue=QUANTIZED._replace(branch_scale=True, quant="token_int8")),
    Signature(BF16, 5376, epilogue=QUANTIZED._replace(pre_weight=BF16, layer_scale=BF16, quant="token_fp8")),
    Signature(BF16, 5120, epilogue=QUANTIZED._replace(pre_weight=BF16, weight=None, quant="token_int8")),
    Signature(
        BF16,
        2880,
        PrologueSpec("moe_finalize", 4, weights=FP32, padding=192),
        QUANTIZED._replace(quant="mxfp8", layout="128x4", padding=192),
    ),
]


@pytest.mark.parametrize("turn", range(len(RELEASES)), ids=RELEASES)
def test_the_scales_int8_and_padded_rows_spill_nothing(turn):
    for number, signature in enumerate(WIDER_EPILOGUES, turn):
        exchange = EXCHANGES[number % len(EXCHANGES)]
        # With four packs per thread, some exchanges spill a few words without these steps too.
        classes = [each for each in size_classes(signature, exchange, True) if each.launch_config.packs <= 2]
        spec = KernelSpec(signature, exchange, 4, classes[turn % len(classes)].launch_config)
        assert not spills(RELEASES[turn], spec, ARCHS[number % 2]), spec


@pytest.mark.parametrize(("hidden", "packs"), [(2880, 2), (3072, 2), (4096, 1), (8192, 1)])
def test_a_mid_sized_moe_push_has_one_pack_per_thread_unless_that_would_spill(hidden, packs):
    prologue = PrologueSpec("moe_finalize", 8, weights=FP32, shared=True)
    signature = Signature(BF16, hidden, prologue, NORM_SIGNATURE.epilogue)
    config = size_classes(signature, "two_shot_push", True)[-2].launch_config
    spec = KernelSpec(signature, "two_shot_push", 4, config)
    assert not spills("13.0", spec, 90)
    assert config.packs == packs


def with_a_predicated_multicast_store():
    """ptx.cuh with the guard as a PTX predicate, which is how all its other stores are written."""
    text, count = re.subn(
        r'if \(wanted\) \{(\s*asm volatile\()("multimem\.st[^"]*)"(.*?"l"\(to_all\))',
        r'{\1IF(5) \2 }"\3, "r"(u32(wanted))',
        PTX,
        flags=re.DOTALL,
    )
    assert count == 1
    return text


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("release", RELEASES[:2])
def test_the_check_sees_these_releases_drop_the_predicate_of_a_multicast_store(release, arch):
    found = miscompiled(release, arch, with_a_predicated_multicast_store())
    assert found == ["multicast_store(pack, data, wanted)"]


def unguarded_multicast_stores(release, arch, signature, exchange, ptx=PTX):
    """A probe cannot show what the optimiser does to the branch inside a whole kernel."""
    spec = KernelSpec(signature, exchange, 4, size_classes(signature, exchange, True)[-1].launch_config)
    (kernel,) = disassemble(
        compile_with(release, spec.kernel().code, arch, {"common/ptx.cuh": ptx.encode()})
    ).values()
    line = ptx[: ptx.index('"multimem.st')].count("\n") + 1
    stores = [each for each in kernel if each.opcode.startswith("STG") and abs(each.line - line) <= 2]
    assert stores
    return [store for store in stores if not store.is_conditional]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("signature", "exchange"),
    [(Signature(BF16), "multicast_push"), (NORM_SIGNATURE, "switch_reduce")],
    ids=["multicast_push", "switch_reduce"],
)
def test_whole_kernels_keep_the_guard_of_each_multicast_store(release, arch, signature, exchange):
    assert unguarded_multicast_stores(release, arch, signature, exchange) == []
    if (release, arch) == ("13.0", 90):
        assert unguarded_multicast_stores(
            release, arch, signature, exchange, with_a_predicated_multicast_store()
        )
