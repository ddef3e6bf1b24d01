"""Pixel-level operations: interpolation, normalization, warping and cost volumes."""
