"""A run's record. It lies below `training`, since scores must tell whether they are current."""
