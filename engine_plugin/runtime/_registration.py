"""Graph buffers: the device table through which a captured kernel finds its peers' own inputs.

A captured call takes a row. A row holds each rank's input address as this process maps it, or zeros,
which tell the kernel to stage its input through the workspace. All ranks fill a row or none does.

A released graph may still be replayed after its row has gone to a later capture. So no two calls get the
same number, a row ends in a tag of one more than that number, and a kernel that finds another's tag stages.
"""

import logging
from array import array
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.memory._driver import Driver
from engine_plugin.memory._regions import REFUSALS, Importer, Place, Region, export

_log = logging.getLogger("tpfuse")

ROWS = 65_536
_ADDRESS_BYTES = 8

_RegionKey = tuple[int, int]  # a rank, and one of its regions


@dataclass(eq=False)
class Registration:
    """The outcome of one capture. The counts are of captured calls, and stay as they are on release."""

    registered: int
    staged: int
    rows: range
    mappings: ExitStack = field(default_factory=ExitStack, repr=False)


@dataclass(frozen=True)
class _Claim:
    address: int
    size: int
    allowed: bool


@dataclass(frozen=True)
class _Offer:
    """What one rank claimed, and where its peers can find it."""

    numbers: range
    sizes: list[int]
    regions: list[Region]
    places: list[Place | None]


class GraphRegistry:
    def __init__(self, bootstrap: Bootstrap, driver: Driver) -> None:
        self._bootstrap, self._driver = bootstrap, driver
        self._importer = Importer(driver)
        self._row_bytes = (bootstrap.size + 1) * _ADDRESS_BYTES
        self._first_number = self._next_number = 0
        self._free_rows = range(ROWS)  # the call numbered `_first_number` takes the first of these
        self._has_warned = False
        self._claims: list[_Claim] = []
        self._turned_away = 0
        self._live: list[Registration] = []
        with ExitStack() as owned:
            self._table = driver.allocate(ROWS * self._row_bytes)
            owned.callback(driver.free, self._table)
            self._zero(range(ROWS))
            self._owned = owned.pop_all()

    def begin(self) -> None:
        """Collective. Bring the numbers into step, as an abandoned capture may have left them apart."""
        self._start_at(max(self._bootstrap.gather(self._next_number)))

    def claim(self, address: int, nbytes: int, allowed: bool) -> tuple[int, int] | None:
        """A call's number and its row's address, or None if the table is full. Safe under stream capture."""
        number = self._next_number
        if number - self._first_number == len(self._free_rows):
            self._turned_away += 1
            return None
        self._next_number += 1
        self._claims.append(_Claim(address, nbytes, allowed and nbytes > 0))
        return number, self._row_address(self._free_rows[number - self._first_number])

    def abandon(self) -> None:
        """Local. Forget the claims since the last commit; their rows stay staged."""
        self._claims, self._turned_away = [], 0

    def commit(self) -> Registration:
        """Collective. Fill the rows claimed since the last commit, wherever all ranks can."""
        claims, calls = self._claims, len(self._claims) + self._turned_away
        numbers = range(self._next_number - len(claims), self._next_number)
        rows = self._free_rows[numbers.start - self._first_number :][: len(claims)]
        if self._turned_away and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "tpfuse: the table of graph buffers is full, so %d captured calls stage their inputs. "
                "Call release() on captures whose graphs are no longer replayed",
                self._turned_away,
            )
        self.abandon()
        with ExitStack() as mappings:
            with ExitStack() as exported:
                offers = self._bootstrap.exchange(
                    "graph buffers: export", lambda: self._offer(numbers, claims, exported)
                )
                self._start_at(max(offer.numbers.stop for offer in offers))
                offered = _offered_by_all(offers)
                if not offered:
                    return Registration(0, calls, range(0))
                addresses = self._map(offers, offered, claims, mappings)
            try:
                # Also a barrier: no rank replays before all have filled their tables.
                self._bootstrap.step(
                    "graph buffers: publish", lambda: self._publish(rows, numbers, addresses)
                )
            except BaseException:
                with suppress(*REFUSALS):
                    self._zero(rows)
                raise
            registration = Registration(len(addresses), calls - len(addresses), rows, mappings.pop_all())
        self._live.append(registration)
        self._start_at(self._next_number)
        return registration

    def release(self, registration: Registration) -> None:
        """Collective, and safe to repeat. No kernel may be using the rows. Their graphs stage from now on."""
        if registration not in self._live:
            return

        def drop() -> None:
            self._zero(registration.rows)
            self._live.remove(registration)
            registration.mappings.close()

        self._bootstrap.agree("the graphs to release", {"rows": registration.rows})
        self._bootstrap.step("graph buffers: release", drop)

    def close(self) -> None:
        """Local, and safe to repeat."""
        with self._owned:
            while self._live:
                self._owned.push(self._live.pop().mappings)

    def _start_at(self, number: int) -> None:
        """Give the next calls the longest run of free rows. All ranks have the same rows in use."""
        used = sorted((registration.rows for registration in self._live), key=lambda rows: rows.start)
        starts, stops = [0, *(rows.stop for rows in used)], [*(rows.start for rows in used), ROWS]
        self._free_rows = max(map(range, starts, stops), key=len)
        self._first_number = self._next_number = number

    def _row_address(self, row: int) -> int:
        return self._table + row * self._row_bytes

    def _zero(self, rows: range) -> None:
        self._driver.fill(self._row_address(rows.start), 0, len(rows) * self._row_bytes)

    def _offer(self, numbers: range, claims: list[_Claim], exported: ExitStack) -> _Offer:
        buffers = [(claim.address, claim.size) for claim in claims if claim.allowed]
        regions, found = export(self._driver, buffers, exported)
        places = [found.get((claim.address, claim.size)) if claim.allowed else None for claim in claims]
        return _Offer(numbers, [claim.size for claim in claims], regions, places)

    def _map(
        self, offers: list[_Offer], offered: dict[int, list[Place]], claims: list[_Claim], kept: ExitStack
    ) -> dict[int, list[int]]:
        """The row of each claim whose regions all ranks could map. The mappings go to `kept`."""
        own_rank = self._bootstrap.rank
        mapped: dict[_RegionKey, tuple[int, ExitStack]] = {}

        def map_regions() -> set[_RegionKey]:
            wanted = {key for key in _regions_of(*offered.values()) if key[0] != own_rank}
            for rank, region in sorted(wanted):
                with suppress(*REFUSALS):
                    mapped[rank, region] = self._importer.map(rank, offers[rank].regions[region])
                    kept.push(mapped[rank, region][1])
            return wanted - mapped.keys()

        refused = set().union(*self._bootstrap.exchange("graph buffers: import", map_regions))
        usable = {index: row for index, row in offered.items() if refused.isdisjoint(_regions_of(row))}
        for key in mapped.keys() - _regions_of(*usable.values()):
            mapped[key][1].close()
        return {
            index: [
                claims[index].address if rank == own_rank else mapped[rank, region][0] + offset
                for rank, (region, offset) in enumerate(row)
            ]
            for index, row in usable.items()
        }

    def _publish(self, rows: range, numbers: range, addresses: dict[int, list[int]]) -> None:
        staged = [0] * self._bootstrap.size
        table = array("Q")
        for index, number in enumerate(numbers):
            table.extend([*addresses.get(index, staged), number + 1])
        self._driver.write(self._row_address(rows.start), table.tobytes())


def _offered_by_all(offers: list[_Offer]) -> dict[int, list[Place]]:
    """Each rank's place, for the claims that every rank could export. Empty if the ranks' claims differ."""
    if any((offer.numbers, offer.sizes) != (offers[0].numbers, offers[0].sizes) for offer in offers):
        return {}
    by_claim = enumerate(zip(*(offer.places for offer in offers), strict=True))
    return {index: list(places) for index, places in by_claim if None not in places}


def _regions_of(*rows: list[Place]) -> set[_RegionKey]:
    return {(rank, region) for row in rows for rank, (region, _) in enumerate(row)}
