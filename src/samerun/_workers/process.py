"""Whether this process is a worker.

A worker imports the user's modules, which runs their top-level code once more. That code must
neither start workers of its own nor join the job as a rank.
"""

is_worker = False
