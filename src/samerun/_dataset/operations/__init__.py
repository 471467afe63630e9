"""The methods of `Dataset` that run eagerly. All are built on `scan`."""
