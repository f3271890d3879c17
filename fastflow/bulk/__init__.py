"""Prediction over many files, resumable, here or on Ray."""
