"""How a call reaches the device."""
