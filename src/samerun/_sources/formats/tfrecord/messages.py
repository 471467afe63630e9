"""TRANSITION"""

from samerun._sources.formats.tfrecord.examples import message_class as message_class  # TRANSITION
