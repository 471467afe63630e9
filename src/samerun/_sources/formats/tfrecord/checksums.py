"""TRANSITION"""

from samerun._sources.formats.tfrecord.framing import framed as framed  # TRANSITION
