"""The suites that read files, pack and mix, with the data and the harness that they share."""
