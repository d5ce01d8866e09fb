"""Real processes and stock clients for the tests."""
