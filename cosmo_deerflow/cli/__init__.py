"""The `cosmo-deerflow` command: settings, wiring and terminal output."""
