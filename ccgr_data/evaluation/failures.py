from ccgr_data.evaluation.report.failures import worst_probes  # noqa: F401  MOVED
