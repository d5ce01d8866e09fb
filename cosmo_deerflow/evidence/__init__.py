"""Checks the quotes that a model gives for its data against what tools returned. No I/O."""
