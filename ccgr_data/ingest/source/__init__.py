"""Reading a download: its archives, paths and files."""
