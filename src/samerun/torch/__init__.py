"""Exact data-parallel training for PyTorch."""
