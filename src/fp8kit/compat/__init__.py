"""Other libraries' FP8 calls under their own names and signatures, one module a library."""
