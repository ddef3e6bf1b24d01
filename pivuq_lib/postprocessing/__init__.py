"""Quantities derived from measured fields, each with its uncertainty."""
