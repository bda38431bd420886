"""Votes, process groups and topology, and passing descriptors between ranks."""
