"""Writing a store safely. Start at `update.py`; `names.py` says why late writes do no harm."""
