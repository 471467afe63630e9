"""Two kinds of lock. Both are released if their holder is killed.

- `flock`: the kernel's lock on a file. It is cheap, but other hosts may not see it.
- `lease`: a file with a heartbeat in it. It works across hosts, and costs a thread.
"""
