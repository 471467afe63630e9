"""The suite of the trainers of other frameworks."""
