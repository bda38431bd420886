"""The all-to-all behind `engine_plugin.ulysses`."""
