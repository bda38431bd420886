"""All that stands in for a GPU. Only runtime/_device.py chooses it."""
