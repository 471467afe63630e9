"""Two kinds of lock, both of which a killed holder gives up.

- `flock`: the kernel's lock on a file. It is cheap, but other hosts may not see it.
- `lease`: a file with a heartbeat in it. It holds among hosts, and costs a thread.
"""
