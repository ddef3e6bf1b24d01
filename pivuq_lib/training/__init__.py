"""Losses, optimizers and data sources for the networks."""
