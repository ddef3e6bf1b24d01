"""The public analyses: validate the input, run a method and build the result."""
