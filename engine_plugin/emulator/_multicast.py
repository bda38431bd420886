"""The emulator's multicast objects. One is a file that says who joined it, and what each of them bound."""

import fcntl
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from engine_plugin.emulator._memory import Memory, lock, mappings, memories, require

# Unlike each other and the granularity of chunks, to catch code that takes one for another.
MINIMUM_GRANULARITY = 4 << 20
RECOMMENDED_GRANULARITY = 32 << 20
_LARGEST_TEAM_BYTES = 64 << 10


@dataclass(frozen=True)
class Binding:
    inode: int  # of the bound chunk's file
    size: int


@dataclass
class Team:
    devices: int
    members: dict[str, Binding | None] = field(default_factory=dict)  # by GPU UUID

    def require_complete(self) -> None:
        require(len(self.members) == self.devices, "this would block, since not every device has been added")

    def save(self, fd: int) -> None:
        os.pwrite(fd, pickle.dumps(self), 0)


@contextmanager
def team_of(multicast: Memory) -> Iterator[Team]:
    """Keeps other processes out, and saves the changes."""
    require(multicast.is_multicast, "not a multicast object")
    fcntl.lockf(multicast.fd, fcntl.LOCK_EX)
    try:
        team: Team = pickle.loads(os.pread(multicast.fd, _LARGEST_TEAM_BYTES, 0))
        yield team
        team.save(multicast.fd)
    finally:
        fcntl.lockf(multicast.fd, fcntl.LOCK_UN)


def multicast_ranges() -> list[tuple[int, int, tuple[int, ...]]]:
    """Each multicast mapping here: its base, its bound size, and this process's address of every replica.

    The replicas come in rising order of address, which in a workspace is the order of the ranks.
    """
    with lock:
        usable = [(base, mapping) for base, mapping in mappings.copy().items() if mapping.accessible]
        known = memories.copy()
        addresses = {known[mapping.memory].inode: base for base, mapping in usable if mapping.memory in known}
        ranges = []
        for base, mapping in usable:
            if mapping.kind == "multicast mapping":
                with team_of(known[mapping.memory]) as team:
                    bindings = [binding for binding in team.members.values() if binding]
                require(
                    all(binding.inode in addresses for binding in bindings), "a replica is not mapped here"
                )
                replicas = tuple(sorted(addresses[binding.inode] for binding in bindings))
                ranges.append((base, min((binding.size for binding in bindings), default=0), replicas))
        return ranges
