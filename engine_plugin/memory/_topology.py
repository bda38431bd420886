"""Where a group's ranks are, and how their GPUs are joined."""

import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from engine_plugin.memory._bootstrap import Bootstrap, by_rank, grouped
from engine_plugin.memory._driver import DeviceFacts, Driver

Kind = Literal["nvlink", "pcie", "shared", "none"]


@dataclass(frozen=True)
class Topology:
    """Equal on every rank. `kind` names the weakest link between two of them."""

    kind: Kind
    reason: str  # why the kind is "none"; otherwise empty
    gpu_name: str
    arch: int
    sms: int
    driver_version: int
    ranks_per_gpu: int


def discover(bootstrap: Bootstrap, driver: Driver) -> Topology:
    """Collective. This is what the system claims; only running a kernel proves it."""
    ranks = bootstrap.exchange("identifying the GPUs", lambda: (host_identity(), driver.facts))
    hosts, gpus = [host for host, _ in ranks], [gpu for _, gpu in ranks]
    kind, reason = _classify(bootstrap, driver, hosts, gpus)
    return Topology(
        kind=kind,
        reason=reason,
        gpu_name=gpus[0].name,
        arch=min(gpu.arch for gpu in gpus),
        sms=min(gpu.sms for gpu in gpus),
        driver_version=min(gpu.driver_version for gpu in gpus),
        ranks_per_gpu=max(Counter((host, gpu.uuid) for host, gpu in ranks).values()),
    )


def host_identity() -> str:
    """The kernel's boot id. Containers on one host share it, whatever their hostnames are."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _classify(
    bootstrap: Bootstrap, driver: Driver, hosts: list[str], gpus: list[DeviceFacts]
) -> tuple[Kind, str]:
    if len(by_host := grouped(hosts)) > 1:
        return "none", f"the ranks are on {len(by_host)} hosts ({'; '.join(by_host.values())})"
    models = [f"{gpu.name} (sm_{gpu.arch})" for gpu in gpus]
    if len(set(models)) > 1:
        return "none", f"the GPU models differ: {by_rank(models)}"

    uuids = [gpu.uuid for gpu in gpus]
    others = sorted(set(uuids) - {driver.facts.uuid})
    links = bootstrap.exchange(
        "finding the links between GPUs", lambda: dict(zip(others, driver.links(others), strict=True))
    )
    for rank, reachable in enumerate(links):
        for peer, uuid in enumerate(uuids):
            if reachable.get(uuid) == "none":
                return "none", f"no peer access from rank {rank} ({uuids[rank]}) to rank {peer} ({uuid})"
    if len(set(uuids)) < len(uuids):
        return "shared", ""
    return "pcie" if any("pcie" in reachable.values() for reachable in links) else "nvlink", ""
