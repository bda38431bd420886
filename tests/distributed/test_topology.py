"""Topology from a pretend machine of eight GPUs, and from the one that the tests run on."""

import ctypes
import dataclasses
import functools
import socket
from types import SimpleNamespace

import pynvml
import pytest
import torch

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._gpu import DeviceFacts
from engine_plugin.distributed._nvml import nvml_fabric, nvml_links
from engine_plugin.distributed._topology import Topology, survey
from engine_plugin.emulator._pretend import VARIABLE, pretence
from tests.support.rig import rig

UUIDS = [f"GPU-{letter * 8}" for letter in "abcdefgh"]
# State, status, cluster UUID and clique. A UUID may hold zero bytes, and bytes that are not text.
RACK = (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, pynvml.NVML_SUCCESS, b"\0\xff" * 8, 7)
OTHER_CLIQUE = (*RACK[:3], 8)
OTHER_RACK = (*RACK[:2], b"\0\xfe" * 8, 7)
LONE_HOST = (*RACK[:2], bytes(16), 0)
STARTING = (pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS, *RACK[1:])
FAILED = (RACK[0], pynvml.NVML_ERROR_UNKNOWN, *RACK[2:])
DOMAIN = "00ff" * 8 + "/7"


@dataclasses.dataclass
class Machine:
    """GPUs are joined when they fall in the same run of `nvlink_island`, or of `pcie_island`."""

    gpus: tuple  # by rank
    nvlink_island: int = 8
    pcie_island: int = 8
    reads: bool = True  # over PCIe, wherever writes work
    nvml: str = "whole"  # or "missing", or "own GPU", as in a container that was given one
    hosts: tuple = ()
    fabrics: tuple = ()  # by rank
    multicast: bool = False
    changed: dict = dataclasses.field(default_factory=dict)  # facts of the last rank's GPU


def discover_on(ctx, machine):
    own = machine.gpus[ctx.rank]

    def start():
        if machine.nvml == "missing":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def by_uuid(uuid):
        if machine.nvml == "own GPU" and uuid != UUIDS[own]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return UUIDS.index(uuid)

    def status(first, second, capability):
        island = {
            pynvml.NVML_P2P_CAPS_INDEX_NVLINK: machine.nvlink_island,
            pynvml.NVML_P2P_CAPS_INDEX_WRITE: machine.pcie_island,
            0: machine.pcie_island if machine.reads else 1,
        }[capability]
        joined = first // island == second // island
        return pynvml.NVML_P2P_STATUS_OK if joined else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def fabric_info(gpu, reference):
        if not machine.fabrics:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        info = reference._obj
        assert info.version & 0xFFFFFF == ctypes.sizeof(info)
        info.state, info.status, cluster, info.cliqueId = machine.fabrics[ctx.rank]
        ctypes.memmove(ctypes.addressof(info) + type(info).clusterUuid.offset, cluster, 16)

    patch = ctx.monkeypatch
    patch.setattr(pynvml, "nvmlDeviceGetGpuFabricInfoV", fabric_info)
    patch.setattr(pynvml, "nvmlInit", start)
    patch.setattr(pynvml, "nvmlShutdown", lambda: None)
    patch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    patch.setattr(pynvml, "nvmlDeviceGetP2PStatus", status)
    patch.delattr(pynvml, "nvmlDeviceGetHandleByIndex")
    patch.setattr(socket, "gethostname", lambda: f"container-{ctx.rank}")
    facts = DeviceFacts(UUIDS[own], "H100", 90, 132, 13000, nvml_fabric(UUIDS[own]), machine.multicast)
    if machine.hosts:
        facts = dataclasses.replace(facts, host=machine.hosts[ctx.rank])
    if ctx.rank == ctx.world - 1:
        facts = dataclasses.replace(facts, **machine.changed)
    driver = SimpleNamespace(facts=facts, links=functools.partial(nvml_links, facts.uuid))
    return survey(Bootstrap(ctx.group, ctx.device), driver).topology()


def two_hosts(*fabrics, **more):
    return Machine((0, 1, 2, 3), hosts=("a", "a", "b", "b"), fabrics=fabrics, **more)


def apart(domains=""):
    reason = "the ranks are on 2 hosts (ranks 0, 1; ranks 2, 3)"
    reason += (
        domains and f", and their NVLink domains differ: {DOMAIN} on ranks 0, 1 and {domains} on ranks 2, 3"
    )
    return {"kind": "none", "reason": reason, "hosts": 2, "islands": ((0, 1), (2, 3))}


MNNVL = {"kind": "mnnvl", "hosts": 2, "fabric": True}
MACHINES = {
    "nvlink": (Machine((0, 1, 2, 3)), {}),
    "one rank": (Machine((5,)), {}),
    "pcie": (Machine((0, 1), nvlink_island=1), {"kind": "pcie"}),
    "two islands": (Machine((2, 3, 4, 5), nvlink_island=4), {"kind": "pcie"}),
    # CUDA numbers these GPUs 0 and 1 either way, whether CUDA_VISIBLE_DEVICES holds indices or UUIDs.
    "visible 3,1": (Machine((3, 1), nvlink_island=2), {"kind": "pcie"}),
    "visible 7,6": (Machine((7, 6), nvlink_island=2, pcie_island=2), {}),
    "no peer access": (
        Machine((0, 1, 4), nvlink_island=4, pcie_island=4),
        {
            "kind": "none",
            "reason": "no peer access from rank 0 (GPU-aaaaaaaa) to rank 2 (GPU-eeeeeeee)",
            "islands": ((0, 1), (2,)),
        },
    ),
    "writes but no reads": (
        Machine((0, 1), nvlink_island=1, reads=False),
        {
            "kind": "none",
            "reason": "no peer access from rank 0 (GPU-aaaaaaaa) to rank 1 (GPU-bbbbbbbb)",
            "islands": ((0,), (1,)),
        },
    ),
    "shared": (Machine((0, 0, 0, 1)), {"kind": "shared", "ranks_per_gpu": 3}),
    "two hosts": (Machine((0, 1, 2, 3), hosts=("a", "a", "b", "b")), apart()),
    "ranks dealt round the hosts": (
        Machine((0, 1, 2, 3), hosts=("a", "b", "a", "b")),
        apart()
        | {"reason": "the ranks are on 2 hosts (ranks 0, 2; ranks 1, 3)", "islands": ((0, 2), (1, 3))},
    ),
    "islands inside a host": (
        two_hosts(nvlink_island=3, pcie_island=3),
        apart() | {"islands": ((0, 1), (2,), (3,))},
    ),
    "one rack": (two_hosts(*[RACK] * 4), MNNVL),
    "one rack, multicast": (two_hosts(*[RACK] * 4, multicast=True), MNNVL | {"multicast": True}),
    "one tray, one GPU a container": (
        Machine((0, 1), nvml="own GPU", fabrics=(RACK, RACK)),
        {"fabric": True},
    ),
    "two cliques": (two_hosts(RACK, RACK, OTHER_CLIQUE, OTHER_CLIQUE), apart(DOMAIN[:-1] + "8")),
    "two racks": (two_hosts(RACK, RACK, OTHER_RACK, OTHER_RACK), apart("00fe" * 8 + "/7")),
    "two hosts with switches of their own": (two_hosts(*[LONE_HOST] * 4), apart()),
    "a host that has not joined the fabric": (two_hosts(RACK, RACK, STARTING, FAILED), apart("none")),
    "multicast on all but one": (Machine((0, 1), multicast=True, changed={"multicast": False}), {}),
    "multicast on a shared GPU": (Machine((0, 0), multicast=True), {"kind": "shared", "ranks_per_gpu": 2}),
    "mixed models": (
        Machine((0, 1), changed={"name": "A100", "arch": 80}),
        {
            "kind": "none",
            "reason": "the GPU models differ: H100 (sm_90) on rank 0 and A100 (sm_80) on rank 1",
            "arch": 80,
            "islands": ((0,), (1,)),
        },
    ),
    "fewer SMs": (Machine((0, 1), changed={"sms": 114}), {"sms": 114}),
    "no NVML": (Machine((0, 1), nvml="missing"), {"kind": "pcie"}),
    "one GPU a container": (Machine((0, 1), nvml="own GPU"), {"kind": "pcie"}),
}


@pytest.mark.parametrize(("machine", "differences"), MACHINES.values(), ids=MACHINES)
def test_every_rank_finds_the_same_topology(ranks, machine, differences):
    world = len(machine.gpus)
    usual = Topology("nvlink", "", "H100", 90, 132, 13000, 1, (tuple(range(world)),), 1, False, False)
    expected = dataclasses.replace(usual, **differences)
    assert ranks.run(world, discover_on, machine) == [expected] * world


def discover_here(ctx, pretend=""):
    with rig(ctx, pretend) as (bootstrap, driver):
        return survey(bootstrap, driver).topology()


def test_the_topology_of_this_machine(ranks):
    first, second = ranks.run(2, discover_here)
    assert first == second
    if not torch.cuda.is_available():
        assert first == Topology("nvlink", "", "emulated GPU", 90, 4, 0, 1, ((0, 1),), 1, False, False)
    elif torch.cuda.device_count() == 1:
        assert (first.kind, first.ranks_per_gpu) == ("shared", 2)


@pytest.mark.parametrize(
    ("pretend", "members", "hosts", "islands"),
    [
        ("ranks_per_host=2", (0, 1, 2), 2, ((0, 1), (2,))),
        ("ranks_per_host=2", (1, 2), 2, ((0,), (1,))),
        ("ranks_per_host=2", (2, 3), 1, ((0, 1),)),
        ("ranks_per_host=2,fabric", (0, 1, 2, 3), 2, ((0, 1, 2, 3),)),
        ("ranks_per_host=1, fabric, hosts_per_domain=2", (0, 1, 2, 3), 4, ((0, 1), (2, 3))),
    ],
)
def test_a_process_keeps_its_pretend_host_in_any_group(ranks, pretend, members, hosts, islands):
    [topology] = set(ranks.run(len(members), discover_here, pretend, members=members))
    assert (topology.hosts, topology.islands) == (hosts, islands)
    if torch.cuda.device_count() == 1:
        assert topology.ranks_per_gpu == len(members)


@pytest.mark.parametrize("text", ["ranks_per_host=0", "racks=2", "fabric=perhaps"])
def test_a_bad_pretence_is_named(monkeypatch, text):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ValueError, match=f"{VARIABLE}: {text.partition('=')[0]}: "):
        pretence()


def ask_nvml_for_this_gpu(ctx):
    with rig(ctx) as (_, driver):
        pynvml.nvmlInit()
        assert (
            pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(driver.facts.uuid)) == driver.facts.uuid
        )
        pynvml.nvmlShutdown()
        assert driver.links(["GPU-00000000-0000-0000-0000-000000000000"]) == ["pcie"]


@pytest.mark.gpu
def test_nvml_knows_the_gpu_by_the_drivers_uuid(ranks):
    ranks.run(1, ask_nvml_for_this_gpu)
