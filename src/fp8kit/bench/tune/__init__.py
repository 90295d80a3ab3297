"""`fp8kit tune`: time the plans that a card has for a call, and check what each gives."""
