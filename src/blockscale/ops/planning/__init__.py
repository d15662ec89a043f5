"""What all operations share: backends, cached plans and the ops that compilers see."""
