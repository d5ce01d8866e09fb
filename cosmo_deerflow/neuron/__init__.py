"""DeerFlow as a Neuron: its input, conversations, questions and results."""
