"""The launch audit: compiles what dispatch can choose, with no GPU, and checks that it fits."""
