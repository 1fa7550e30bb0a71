"""Applications of `Engine`: the commands, the report, the HTTP service and Ray."""
