"""What a store's files hold: the manifest, indexes, shards and members."""
