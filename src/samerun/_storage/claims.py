# ruff: noqa  # TRANSITION
from samerun._storage.locks.lease import Lease, leased  # TRANSITION

Claim = Lease  # TRANSITION
claimed = leased  # TRANSITION
