"""`fp8kit check`: a card, or the code compiled for one, against the oracles."""
