"""The operators. A public function checks its arguments, and an `@operator` trusts them."""
