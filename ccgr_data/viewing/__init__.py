"""Looking at the data: summaries for `ccgr info`, and pictures for `ccgr show`. No torch."""
