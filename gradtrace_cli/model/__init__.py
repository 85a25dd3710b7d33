"""The recorded trace as plain values, its names and its file format."""
