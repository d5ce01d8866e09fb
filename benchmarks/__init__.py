"""Measures cosmo-deerflow beside Synadia's DeerFlow channel. Run `python -m benchmarks`."""
