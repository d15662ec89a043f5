"""The user's text as documents: plain text, chats, or tokens."""

import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint.files.source import PathLike

MAX_BYTES = 1 << 28
_JSON_LINES = ".jsonl", ".ndjson"
_FIELDS = "messages", "text", "input_ids"
_AS_UTF_8 = "save it as that, uncompressed"
_RECORD = re.compile(rf'(\[\s*)?{{\s*[^\n]{{0,1000}}"({"|".join(_FIELDS)})"\s*:')

Text = PathLike | Iterable[Any]


class Document(NamedTuple):
    #: Where it came from, for messages.
    place: str
    #: Text, the messages of a chat, or tokens.
    content: str | list[dict[str, Any]] | torch.Tensor


def documents(text: Text) -> Iterator[Document]:
    """Of a file, whose suffix tells plain text from JSON, or of records like a JSON file's."""
    if isinstance(text, (str, os.PathLike)):
        return _of_file(Path(text))
    if not isinstance(text, Iterable):
        raise TypeError(f"the text must be a file or a list of records, got {type(text).__name__}")
    # These would give their lines unparsed, and the names of their columns.
    if isinstance(text, io.IOBase):
        raise ValueError("the text is an open file; give its name, which tells how to read it")
    if hasattr(text, "columns"):
        raise ValueError("the text is a table; give one of its columns as a list")
    is_one = _is_record(text) if isinstance(text, list) else getattr(text, "ndim", 2) == 1
    records = [text] if is_one or isinstance(text, Mapping) else text
    return (d for index, record in enumerate(records) for d in _of_record(f"text[{index}]", record))


def _of_file(path: Path) -> Iterator[Document]:
    content, suffix = _read(path), path.suffix.lower()
    if suffix in _JSON_LINES:
        lines = enumerate(content.split("\n"), 1)  # `splitlines` would cut at U+2028 in a string
        places = ((f"{path}, line {number}", line) for number, line in lines if line.strip())
        advice = "; a file whose records span several lines is named .json"
        return (d for at, line in places for d in _of_record(at, _parse(at, line, advice)))
    if suffix == ".json":
        value = _parse(str(path), content, "; a file with a record on each line is named .jsonl")
        records = value if isinstance(value, list) and not _is_record(value) else [value]
        numbered = enumerate(records, 1)
        return (d for n, record in numbered for d in _of_record(f"{path}, record {n}", record))
    content = content.strip()
    if _RECORD.match(content):
        raise ValueError(
            f"{path} starts like a JSON record; name it .jsonl or .json, if it is such"
        )
    return iter([Document(str(path), content)])


def _read(path: Path) -> str:
    if not os.path.exists(path) or path.is_dir():  # unlike Path's, it takes a name of any length
        raise ValueError(
            f"the text must be a file, and {str(path)[:200]!r} is none; "
            "in Python, the text itself goes in a list"
        )
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has more than {MAX_BYTES >> 20} MiB, which is the limit")
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(MAX_BYTES)  # a pipe has no size
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); {_AS_UTF_8}") from None
    if "\0" in content:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes); {_AS_UTF_8}")
    return content


def _parse(place: str, source: str, advice: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}{advice}") from None


def _of_record(place: str, record: Any) -> list[Document]:
    """One, or one for each member of a batch."""
    mask, field = None, None
    if isinstance(record, Mapping):
        field = next((field for field in _FIELDS if record.get(field) is not None), None)
        if field is None:
            has = ", ".join(repr(key) for key in list(record)[:8] if record[key] is not None)
            raise ValueError(
                f'{place} needs "text", "messages" or "input_ids", and has {has or "no value"}'
            )
        mask = record.get("attention_mask") if field == "input_ids" else None
        record = record[field]
    record, mask = map(_plain, (record, mask))
    if isinstance(record, list) and any(isinstance(r, torch.Tensor) for r in record):
        return _of_record(place, _only_batch(place, record, mask))
    if isinstance(record, list) and _is_tokens(record):
        return [Document(place, _unpadded(place, record, mask))]
    if isinstance(record, str) or (isinstance(record, list) and _is_chat(record)):
        return [Document(place, record)]
    if isinstance(record, list) and all(isinstance(r, list) and _is_tokens(r) for r in record):
        masks = (
            mask if isinstance(mask, list) and len(mask) == len(record) else [mask] * len(record)
        )
        return [Document(place, _unpadded(place, *row)) for row in zip(record, masks, strict=True)]
    if isinstance(record, list) and all(_is_member(r, field) for r in record):
        return [d for n, member in enumerate(record) for d in _of_record(f"{place}[{n}]", member)]
    raise ValueError(
        f'{place} must be a string, a list of token ids, or a list of messages with "role" and '
        '"content"'
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _only_batch(place: str, tensors: list[Any], mask: Any) -> Any:
    """What a `DataLoader` makes of a `TensorDataset` of tokens."""
    if len(tensors) == 1 and tensors[0].dim() == 2 and mask is None:
        return tensors[0]
    # It turns lists of tokens into a tensor for each position, which looks like one for each text.
    raise ValueError(
        f"{place} is a list of tensors, which may be rows, columns or labels; give a batch as one "
        'tensor, or as a dict of tensors with "input_ids"'
    )


def _is_member(item: Any, field: str | None) -> bool:
    """Whether it may be one of a batch of texts, chats or records, which is under that field."""
    if isinstance(item, Mapping):
        return field is None and "role" not in item and any(key in item for key in _FIELDS)
    if isinstance(item, str):
        return field in (None, "text")
    return isinstance(item, list) and _is_chat(item)


def _unpadded(place: str, tokens: list[int], mask: Any) -> torch.Tensor:
    if mask is not None:
        if not (
            isinstance(mask, list) and len(mask) == len(tokens) and all(m in (0, 1) for m in mask)
        ):
            raise ValueError(f"the attention_mask of {place} must have a 0 or a 1 for each token")
        tokens = list(itertools.compress(tokens, mask))
    return torch.tensor(tokens, dtype=torch.int64, device="cpu")


def _is_record(items: list[Any]) -> bool:
    """Whether a list is one record, and not a list of them."""
    return _is_tokens(items) or _is_chat(items)


def _is_tokens(items: list[Any]) -> bool:
    return all(type(item) is int and 0 <= item < 2**63 for item in items)


def _is_chat(items: list[Any]) -> bool:
    """A `DataLoader` makes one list of messages of several chats, with a list for each role."""
    return all(
        isinstance(item, dict)
        and isinstance(item.get("role"), str)
        and ("content" in item or "tool_calls" in item)
        for item in items
    )
