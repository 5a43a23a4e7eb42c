"""From a caller's state, which may be sharded among ranks, to standard files."""
