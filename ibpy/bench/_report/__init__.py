"""Results as tables, CSV, plots and an HTML page."""
