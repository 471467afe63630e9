"""The suites of `Replicas`."""
