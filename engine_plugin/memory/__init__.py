"""Internal: topology, votes between ranks, shared workspaces and graph buffers."""
