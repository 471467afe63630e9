"""Opening files."""

from samerun._sources.formats import open_files as open_files
