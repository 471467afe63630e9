# ruff: noqa  # TRANSITION
from samerun._workers import mapped_arrays as m  # TRANSITION

place = m.file_region  # TRANSITION
reduce = m.reduce  # TRANSITION
ReplacedFileError = m.ReplacedFileError  # TRANSITION
