# ruff: noqa  # TRANSITION
from samerun._workers.user_warnings import warn as warn  # TRANSITION
