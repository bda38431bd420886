"""What every layer uses: files, values, formats, tensors, and torch's private names."""
