"""Fused tensor-parallel collectives for LLM serving."""

from engine_plugin._version import __version__
from engine_plugin.config import Config
from engine_plugin.errors import CollectiveError, CollectiveMismatch, CollectiveTimeout, SetupError, Unsupported
from engine_plugin.quant import Quant
