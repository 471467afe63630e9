"""CSV and TSV. All guessing about such files stays in this folder.

`syntax` splits records, and `values` reads cells. `layout` and `header` guess the delimiter and the
names, `columns` the types, and `extras` the rows that are not data. The guesses are released
behaviour, on which saved states depend: give a new case an option or an error, not another guess.
"""
