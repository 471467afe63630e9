"""What a folder's names and descriptions say: its splits, and which of its files are not data."""
