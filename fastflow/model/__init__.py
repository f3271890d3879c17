"""A classifier with a head on it, and its files."""
