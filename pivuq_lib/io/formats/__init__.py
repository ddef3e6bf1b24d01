"""One module for each result format; `io.storage` and `io.vectors` select them by suffix."""
