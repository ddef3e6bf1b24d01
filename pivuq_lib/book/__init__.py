"""Helpers that several chapters of the book share."""
