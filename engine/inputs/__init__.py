"""From files, archives and arrays to 8-bit pixels."""
