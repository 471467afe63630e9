"""TRANSITION"""

from samerun._sources.formats.images.tables import WithImages as WithImages  # TRANSITION
