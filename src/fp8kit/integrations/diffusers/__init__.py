"""diffusers: its attention layers, and guards on its saving."""
