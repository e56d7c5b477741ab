"""Writing a store safely: shards, commits, repairs and the lock."""
