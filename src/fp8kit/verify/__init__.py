"""Ways to check results: a float64 oracle, and measures of a language model's quality."""
