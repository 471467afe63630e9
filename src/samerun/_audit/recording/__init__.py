"""Running a loader in real processes, and writing down a trace of what it yields."""
