"""A rendezvous in the process group's store, after which ranks read in turn."""
