"""People's files: listing them, and reading archives, pickles, pictures and videos. No torch."""
