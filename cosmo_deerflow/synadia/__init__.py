"""A Neuron as a Synadia agent, and a Synadia agent as a Neuron. Knows only cosmonapse signals."""
