"""Thin adapters that put a `Communicator` into an inference engine."""
