"""Images, as files in `folder`s, joined with `metadata`, or in another format's `columns`."""
