"""`cache`: samples are encoded by their `layouts`, and read back through a `source`."""
