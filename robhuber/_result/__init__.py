"""The fit, its file and its labels."""
