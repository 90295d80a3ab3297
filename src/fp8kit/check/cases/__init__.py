"""The calls that `fp8kit check` makes, each with its oracle's answer."""
