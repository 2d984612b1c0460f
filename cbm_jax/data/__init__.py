"""Data in memory or in memory maps, with no knowledge of the files it came from."""
