"""One module for each command, with a `run_command(arguments)` that returns the exit status."""
