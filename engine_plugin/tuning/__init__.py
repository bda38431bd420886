"""Choosing a strategy for each size by timing them."""
