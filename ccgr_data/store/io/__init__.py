"""Reading a store's bytes from a disk or a remote filesystem."""
