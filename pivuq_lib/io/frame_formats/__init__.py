"""One module per input format, each with `open_recording`; `io.images.FORMATS` lists them."""
