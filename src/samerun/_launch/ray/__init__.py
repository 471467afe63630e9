"""The Ray engine.

`cluster` connects to Ray. Ray Train places one `worker` for each rank, and the `driver` in the
launcher hears from them through one actor, the board.
"""
