"""Worker processes that do pure jobs in order. They know neither data sets nor positions."""
