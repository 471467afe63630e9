"""Checks for mistakes in the user's code that would silently change a run, one in each module."""
