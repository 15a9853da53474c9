"""Timings of the product, beside a textbook version of the same maths."""
