"""What the suites `tuning` and `sweeping` need: learning curves, searches and a simulator."""
