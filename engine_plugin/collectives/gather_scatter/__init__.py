"""All-gather and reduce-scatter."""
