"""The local engine: runs a job on this host, alone or as one of several elastic nodes.

`agent` starts each attempt's ranks. `elastic` nodes find each other by a `rendezvous`.
"""
