"""CSV and TSV. All guessing about such files stays in this folder.

`syntax` splits records. `layout` and `header` guess the delimiter and the names, `values` the
types, and `format` the rows that are not data. The guesses are released behaviour, on which saved
states depend: give a new case an option or an error, not another guess.
"""
