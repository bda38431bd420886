"""What the tests share. One suite runs on a GPU where there is one, and on the emulator elsewhere."""

from tests.support.device_memory import device_tensor
from tests.support.ranks import Ranks, RanksFailed

__all__ = ["Ranks", "RanksFailed", "device_tensor"]
