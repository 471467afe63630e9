"""TRANSITION"""

from samerun._sources.formats.images.tables import table_options as table_options  # TRANSITION
