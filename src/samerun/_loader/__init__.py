"""`Loader`: an order applied to a data set, with a position that can be saved and resumed.

From the top down:

- `loader` is the public class. `core` is its inside, which `Run` and the adapters use too.
- `arguments` checks the sizes, weights, lengths and skipped steps that a loader is given.
- `evaluation` is a pass for trainers that gather results.
- `cursor` owns the position. `state` saves it, and `resuming` finds the order that continues it.
- `reading` turns a range of steps into batches, and has no position.
- `schedules` has those of a stream and of chosen slots.
- `step` and `output` are what the user gets.
"""
