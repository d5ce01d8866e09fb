"""The bytes of a run as events and an outcome. No I/O."""
