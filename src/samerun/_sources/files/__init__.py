"""What all file formats share: indexes, column types, and gathering rows from many files."""
