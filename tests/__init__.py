"""A package, so that worker processes import the test modules by the names that pytest gives them."""
