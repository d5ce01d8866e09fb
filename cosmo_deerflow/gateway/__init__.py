"""Talk to DeerFlow: login, threads, files, and following a run to its end."""
