"""The all-to-all of sequence-parallel attention: a share of the tokens for a share of the heads, and back."""

from engine_plugin.collectives.all_to_all._layout import Layout
from engine_plugin.collectives.all_to_all._streams import Transfer
from engine_plugin.ulysses._ulysses import Ulysses

__all__ = ["Layout", "Transfer", "Ulysses"]
