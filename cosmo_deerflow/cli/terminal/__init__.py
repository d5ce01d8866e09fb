"""The parts of `ask` and `replay`. An agent's chunks become records, and every output is made from those."""
