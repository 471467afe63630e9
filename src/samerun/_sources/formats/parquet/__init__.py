"""Parquet: `thrift` and `footer` read a file's metadata, `row_groups` its values."""
