"""Scoring a generator on a dataset."""
