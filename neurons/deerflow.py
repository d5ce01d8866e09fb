"""DeerFlow, a research agent. Set DEERFLOW_URL, and DEERFLOW_USERNAME and DEERFLOW_PASSWORD if it has a login."""

from cosmo_deerflow import DeerFlowAxon

AXON = DeerFlowAxon(neuron_id="deerflow")
