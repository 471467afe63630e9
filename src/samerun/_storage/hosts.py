# ruff: noqa  # TRANSITION
from samerun._storage.network_fs import revalidate  # TRANSITION

look_again = revalidate  # TRANSITION
