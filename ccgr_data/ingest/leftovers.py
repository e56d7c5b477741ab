from ccgr_data.ingest.source.paths import packed_codes  # noqa: F401  MOVED
