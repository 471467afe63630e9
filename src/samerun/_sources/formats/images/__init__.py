"""Images: files as a `format`, joined with `metadata`, or in another format's `columns`."""
