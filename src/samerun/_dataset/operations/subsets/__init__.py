"""`filter` and `split`: choosing rows once, and keeping their ids."""
