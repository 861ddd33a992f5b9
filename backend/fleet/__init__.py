"""Connections to the agents."""
