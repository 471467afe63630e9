"""The Ray engine: `engine` connects to Ray, and `driver` runs a job there."""
