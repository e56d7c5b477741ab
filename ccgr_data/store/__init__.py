"""The store: WebDataset shards, an index of byte ranges, and a manifest. No torch."""
