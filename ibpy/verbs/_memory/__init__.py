"""Protection domains, regions and windows."""
