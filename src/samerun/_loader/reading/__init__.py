"""Reading steps."""
