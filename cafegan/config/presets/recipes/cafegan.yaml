# The defaults in schema.py are CAFE-GAN itself.
