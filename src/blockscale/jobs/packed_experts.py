"""The job of tokens times the packed experts that they chose."""

from dataclasses import dataclass

import torch

from ..formats import Format


@dataclass(frozen=True)
class ChosenExpertsJob:
    """Each choice is a token times one expert, whose `parts` are matrices `[rows, depth]`.

    Tensors, all contiguous: the tokens, the experts' indexes, the matrices' codes, scales and any
    tensor scales, any biases, and the result `[choices, parts * rows]`. An index that names no
    expert gives zeros. Only GPUs need this job.
    """

    format: Format
    experts: int
    parts: int
    rows: int
    depth: int
    choices: int
    #: So many consecutive choices share a token.
    choices_per_token: int
    #: Of the tokens, the biases and the result.
    dtype: torch.dtype
    has_bias: bool
