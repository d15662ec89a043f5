"""A small language of vectors, branches and loads, over LLVM."""
