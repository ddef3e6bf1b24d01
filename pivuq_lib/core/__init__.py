"""Types, argument validation, compilation, threads and atomic writes that every layer uses."""
