# The defaults in schema.py are the paper's size.
