from ccgr_data.ingest.write.names import JOURNAL  # noqa: F401  MOVED
