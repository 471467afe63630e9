"""The suites of the memory planner."""
