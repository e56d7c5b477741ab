from ccgr_data.ingest.source.listing import Survey, from_all, survey  # noqa: F401  MOVED
