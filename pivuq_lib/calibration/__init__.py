"""Conversion from pixels to physical units: scale factors and camera models."""
