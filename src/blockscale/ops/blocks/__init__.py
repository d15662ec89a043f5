"""The norm and the rotary embedding of a transformer block, for eager calls of the layers."""
