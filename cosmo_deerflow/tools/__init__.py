"""The MCP server through which DeerFlow calls Neurons, Synadia agents, Effectors and Engrams."""
