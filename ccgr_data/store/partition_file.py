from ccgr_data.store.partition import read_lists  # noqa: F401  MOVED
