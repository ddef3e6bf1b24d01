"""The `pivuq` command, with one module for each subcommand."""
