"""Where a group's ranks are, and how their GPUs are joined."""

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Literal

from engine_plugin.memory._bootstrap import Bootstrap, by_rank, grouped
from engine_plugin.memory._driver import DeviceFacts, Driver, Link
from engine_plugin.memory._pretend import pretence

Kind = Literal["nvlink", "mnnvl", "pcie", "shared", "none"]

_Links = dict[tuple[int, int], Link]  # from one rank to another


@dataclass(frozen=True)
class Topology:
    """Equal on every rank. `kind` names the weakest link between two of them.

    Tuned plans are cached under it, so it holds nothing that names one machine or one boot.
    """

    kind: Kind
    reason: str  # why the kind is "none"; otherwise empty
    gpu_name: str
    arch: int
    sms: int
    driver_version: int
    ranks_per_gpu: int
    # Ranks with one GPU model that all reach each other's memory. Several just when the kind is "none".
    islands: tuple[tuple[int, ...], ...]
    hosts: int
    fabric: bool  # NVML puts all the GPUs in one NVLink domain
    multicast: bool  # all the GPUs claim it, and no two ranks share one


@dataclass(frozen=True)
class _Place:
    machine: str
    pretend_host: int
    gpu: DeviceFacts

    @property
    def host(self) -> tuple[str, int]:
        return self.machine, self.pretend_host

    @property
    def model(self) -> str:
        return f"{self.gpu.name} (sm_{self.gpu.arch})"

    @property
    def domain(self) -> str | None:
        return self.gpu.fabric.domain if self.gpu.fabric else None


@dataclass(frozen=True)
class Survey:
    """What the system claims of a group's GPUs and links. Only running a kernel proves it."""

    places: Sequence[_Place]
    links: _Links

    def topology(self, pcie: bool = True, fabric: bool = True, multicast: bool = True) -> Topology:
        """The arguments say which paths may be used."""
        places = self.places

        def usable(rank: int, peer: int) -> Link:
            is_allowed = fabric or places[rank].host == places[peer].host
            link = self.links[rank, peer]
            return link if is_allowed and (pcie or link != "pcie") else "none"

        found = _topology(places, {pair: usable(*pair) for pair in self.links})
        return replace(found, fabric=found.fabric and fabric, multicast=found.multicast and multicast)


def survey(bootstrap: Bootstrap, driver: Driver) -> Survey:
    """Collective."""
    places = bootstrap.exchange(
        "identifying the GPUs", lambda: _Place(host_identity(), pretence().host, driver.facts)
    )
    return Survey(places, _links(bootstrap, driver, places))


def discover(bootstrap: Bootstrap, driver: Driver) -> Topology:
    """Collective. The topology with every path allowed."""
    return survey(bootstrap, driver).topology()


def _topology(places: Sequence[_Place], links: _Links) -> Topology:
    gpus = [place.gpu for place in places]
    islands = _islands(places, links)
    hosts = len({place.host for place in places})
    # Ranks on pretend hosts still compete for a real GPU's SMs.
    ranks_per_gpu = max(Counter((place.machine, place.gpu.uuid) for place in places).values())
    kind: Kind
    if len(islands) > 1:
        kind = "none"
    elif hosts > 1:
        kind = "mnnvl"
    elif ranks_per_gpu > 1:
        kind = "shared"
    else:
        kind = "pcie" if "pcie" in links.values() else "nvlink"
    return Topology(
        kind=kind,
        reason=_why_apart(places, links) if kind == "none" else "",
        gpu_name=gpus[0].name,
        arch=min(gpu.arch for gpu in gpus),
        sms=min(gpu.sms for gpu in gpus),
        driver_version=min(gpu.driver_version for gpu in gpus),
        ranks_per_gpu=ranks_per_gpu,
        islands=islands,
        hosts=hosts,
        fabric=_in_one_domain(places),
        multicast=ranks_per_gpu == 1 and all(gpu.multicast for gpu in gpus),
    )


def host_identity() -> str:
    """The kernel's boot id. Containers on one host share it, whatever their hostnames are."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except (FileNotFoundError, PermissionError):
        return socket.gethostname()


def _in_one_domain(places: Sequence[_Place]) -> bool:
    return places[0].domain is not None and all(place.domain == places[0].domain for place in places)


def _links(bootstrap: Bootstrap, driver: Driver, places: Sequence[_Place]) -> _Links:
    own = places[bootstrap.rank]
    neighbours = sorted({place.gpu.uuid for place in places if place.host == own.host} - {own.gpu.uuid})
    reported = bootstrap.exchange(
        "finding the links between GPUs", lambda: dict(zip(neighbours, driver.links(neighbours), strict=True))
    )

    def link(rank: int, peer: int) -> Link:
        here, there = places[rank], places[peer]
        if here.host != there.host:
            return "nvlink" if _in_one_domain([here, there]) else "none"
        if here.gpu.uuid == there.gpu.uuid:
            return "nvlink"
        found = reported[rank][there.gpu.uuid]
        # "pcie" is also the guess for a GPU that a container hides, and the domain knows better.
        return "nvlink" if found == "pcie" and _in_one_domain([here, there]) else found

    return {pair: link(*pair) for pair in permutations(range(len(places)), 2)}


def _islands(places: Sequence[_Place], links: _Links) -> tuple[tuple[int, ...], ...]:
    """Peer access need not be transitive, so a rank joins the first island where it reaches everyone."""

    def joined(rank: int, peer: int) -> bool:
        reach = "none" not in (links[rank, peer], links[peer, rank])
        return reach and places[rank].model == places[peer].model

    islands: list[list[int]] = []
    for rank in range(len(places)):
        for island in islands:
            if all(joined(rank, peer) for peer in island):
                island.append(rank)
                break
        else:
            islands.append([rank])
    return tuple(map(tuple, islands))


def _why_apart(places: Sequence[_Place], links: _Links) -> str:
    by_host = grouped(place.host for place in places)
    if len(by_host) > 1 and not _in_one_domain(places):
        reason = f"the ranks are on {len(by_host)} hosts ({'; '.join(by_host.values())})"
        if any(place.domain for place in places):
            domains = by_rank(place.domain or "none" for place in places)
            reason += f", and their NVLink domains differ: {domains}"
        return reason
    models = [place.model for place in places]
    if len(set(models)) > 1:
        return f"the GPU models differ: {by_rank(models)}"
    rank, peer = next(pair for pair, link in links.items() if link == "none")
    return (
        f"no peer access from rank {rank} ({places[rank].gpu.uuid}) to rank {peer} ({places[peer].gpu.uuid})"
    )
