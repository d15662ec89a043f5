"""Operations on lists of tensors that are read as flat memory."""
