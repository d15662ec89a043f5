"""A tile's loads and stores: of values, of packed codes and of scales."""
