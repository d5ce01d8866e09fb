"""The wiring, the process and the metrics of a host."""
