"""Documents as windows of tokens, and windows as padded batches."""

import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from ..checkpoint import CheckpointError
from ..checkpoint.model import Model
from .hollow import HollowModel, refusing
from .texts import Document

_VOCABULARIES = "tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken"
_BESIDE_THEM = "*token*.json", "merges.txt", "chat_template.*"
_CONTEXT = 1024
#: Of a batch. Products are at full speed with this many, and a layer's temporaries stay small.
_BATCH_TOKENS = 2048
#: A window is at least this share of the longest in its batch.
_LIKE_LENGTH = 0.8


class Batch(NamedTuple):
    ids: torch.Tensor
    #: Whether each position has a token, and no padding.
    mask: torch.Tensor


class Tokenizer:
    """That of the first checkpoint that has one. It is loaded once some text needs it."""

    def __init__(self, checkpoints: Sequence[Model], trust_remote_code: bool) -> None:
        self._checkpoints, self._trust = checkpoints, trust_remote_code

    def windows(
        self, documents: Iterable[Document], length: int, most: int
    ) -> tuple[list[torch.Tensor], bool]:
        """Windows of 2 to `length` tokens and `most` in all, and whether text was left over.

        None spans two documents. Each starts with the tokenizer's BOS, if it adds one to text.
        """
        windows = []
        for document in documents:
            start, ids = self._encode(document, most)
            for first in range(0, len(ids), length - len(start)):
                window = [*start, *ids[first : first + length - len(start)]]
                if len(window) < 2:  # nothing in it is predicted
                    continue
                if most >= 2:
                    windows.append(torch.tensor(window[:most], device="cpu"))
                if (most := most - len(window)) < 0:
                    return windows, True
        return windows, False

    def _encode(self, document: Document, most: int) -> tuple[list[int], list[int]]:
        """What starts each window, and the tokens: all, or more than `most`."""
        place, text = document
        if isinstance(text, torch.Tensor):
            return [], text.tolist()
        tokenizer, start = self._tokenizer, self._start
        if not isinstance(text, str):
            if not tokenizer.chat_template:
                raise ValueError(f"{place} is a chat, and the tokenizer has no chat template")
            with refusing(f"{place} does not fit the chat template"):
                text = str(tokenizer.apply_chat_template(text, tokenize=False))
        size = 8 * most + 1024
        while True:  # a long text is tokenized only a good way past what is used
            with refusing(f"{place} cannot be tokenized"):
                text[:size].encode()  # names half a surrogate pair, as the tokenizer would not
                ids = tokenizer.encode(text[:size], add_special_tokens=False, verbose=False)
            if size >= len(text) or len(ids) > most + 64:
                return start, ids[len(start) :] if ids[: len(start)] == start else ids
            size *= 4

    @functools.cached_property
    def _start(self) -> list[int]:
        bos = [self._tokenizer.bos_token_id]
        plain = self._tokenizer.encode("a", add_special_tokens=False)
        return bos if self._tokenizer.encode("a")[:1] == bos != plain[:1] else []

    @functools.cached_property
    def _tokenizer(self) -> Any:
        for checkpoint in self._checkpoints:
            folder = checkpoint.source.folder
            # Without a vocabulary, transformers would make an empty tokenizer.
            if folder and _matching(folder.names(), _VOCABULARIES):
                patterns = (*_VOCABULARIES, *_BESIDE_THEM, *["*.py"] * self._trust)
                folder.fetch(_matching(folder.names(), patterns))
                with refusing(f"transformers cannot load the tokenizer of {folder}"):
                    return transformers.AutoTokenizer.from_pretrained(
                        folder.path, trust_remote_code=self._trust
                    )
        names = " or ".join(dict.fromkeys(each.source.name for each in self._checkpoints))
        raise CheckpointError(f"there is no tokenizer in {names}")


def _matching(names: Sequence[str], patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def check_counts(context: int | None, max_tokens: int) -> None:
    for name, count in (("context", context), ("max_tokens", max_tokens)):
        if count is not None and count < 2:
            raise ValueError(f"{name} must be at least 2, got {count}")


def context_of(model: HollowModel, asked: int | None) -> int:
    limit = getattr(model.module.config.get_text_config(), "max_position_embeddings", None)
    if not (isinstance(limit, int) and limit > 1):
        return asked or _CONTEXT
    if asked and asked > limit:
        raise ValueError(f"the context is {asked} tokens, and {model.name} takes at most {limit}")
    return asked or min(_CONTEXT, limit)


def check_tokens(model: HollowModel, windows: Sequence[torch.Tensor]) -> None:
    if not windows:
        raise ValueError("the text is too short: a document needs at least 2 tokens")
    if (largest := max(int(window.max()) for window in windows)) >= model.vocabulary:
        raise ValueError(
            f"the text has the token {largest}, and {model.name} predicts only {model.vocabulary}"
        )


def batches(
    windows: Sequence[torch.Tensor], model: HollowModel, tokens: int = 0
) -> Iterator[Batch]:
    """Windows of like length go together, in batches of `tokens` if that is more than usual.

    A window is padded with its own start. A causal model's tokens do not see padding after them,
    and to a calibration it is more of the same text.
    """
    # Past this length, LongRoPE changes the rotary tables of a whole batch.
    rope = getattr(model.module.config.get_text_config(), "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") or 0
    groups: list[list[torch.Tensor]] = []
    for window in sorted(windows, key=len, reverse=True):
        longest = len(groups[-1][0]) if groups else 0
        is_like = len(window) >= _LIKE_LENGTH * longest and not len(window) <= switch < longest
        if groups and is_like and (len(groups[-1]) + 1) * longest <= max(tokens, _BATCH_TOKENS):
            groups[-1].append(window)
        else:
            groups.append([window])
    for rows in groups:
        places = torch.arange(len(rows[0]), device="cpu")
        ids = torch.stack([row[places % len(row)] for row in rows])
        mask = torch.stack([places < len(row) for row in rows])
        yield Batch(ids.to(model.device), mask.to(model.device))
