"""Cache keys: hashes of the user's code and of all the data that the code refers to."""
