"""Readers and writers for frames, results and network weights."""
