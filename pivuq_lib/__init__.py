"""Particle image velocimetry with calibrated uncertainty."""

import lazy_loader

# Deferred imports, so that measuring one pair loads neither Dask nor Matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
