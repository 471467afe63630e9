"""The methods of `Dataset` that compute something at once. All are built on `scan`."""
