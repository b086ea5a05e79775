"""Saved forms, and the migrations from older ones. Loading runs no code from a file."""
