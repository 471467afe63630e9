"""The local engine: runs a job on this host, alone or as one of several elastic nodes.

`agent` starts each attempt's ranks. `single_node` and `elastic` are the two loops around it.
Elastic nodes find each other with `rendezvous` and `membership`, and exchange the messages of
`round` over a `link` to one store.
"""
