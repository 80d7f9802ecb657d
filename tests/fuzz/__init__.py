"""Fuzz targets: pytest runs them seeded, and `python -m fuzz` for longer, guided by coverage."""
