"""Parquet: `chunks` reads a footer's offsets and statistics, and `format` the row groups."""
