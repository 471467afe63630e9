"""`cache()`: `layouts` encodes samples, `cache` stores them, and `source` reads them back."""
