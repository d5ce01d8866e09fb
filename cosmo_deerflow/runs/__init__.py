"""Runs in DeerFlow: whose they are, starting and following them, and what is stored of them."""
