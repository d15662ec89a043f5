"""The user's text as documents: plain text, chats, or tokens."""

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
    if isinstance(text, Mapping):
        raise TypeError("text takes a file or a list of records, and got one dict")
    is_one = _is_record(text) if isinstance(text, list) else getattr(text, "ndim", 2) == 1
    records = [text] if is_one else text
    return (_document(f"text[{index}]", record) for index, record in enumerate(records))


def _of_file(path: Path) -> Iterator[Document]:
    content, suffix = _read(path), path.suffix.lower()
    if suffix in _JSON_LINES:
        lines = enumerate(content.split("\n"), 1)  # `splitlines` would cut at U+2028 in a string
        places = ((f"{path}, line {number}", line) for number, line in lines if line.strip())
        return (_document(place, _parse(place, line)) for place, line in places)
    if suffix == ".json":
        value = _parse(str(path), content, "; a file with a record on each line is named .jsonl")
        records = value if isinstance(value, list) and not _is_record(value) else [value]
        return (_document(f"{path}, record {n}", record) for n, record in enumerate(records, 1))
    content = content.strip()
    if _RECORD.match(content):
        raise ValueError(
            f"{path} starts like a JSON record; name it .jsonl or .json, if it is such"
        )
    return iter([Document(str(path), content)])


def _read(path: Path) -> str:
    if not os.path.exists(path) or path.is_dir():  # unlike Path's, it takes a name of any length
        raise ValueError(f"the text must be a file, and {str(path)[:200]!r} is none")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has more than {MAX_BYTES >> 20} MiB, which is the limit")
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(MAX_BYTES)  # a pipe has no size
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as that") from None
    if "\0" in content:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes); save it as that")
    return content


def _parse(place: str, source: str, advice: str = "") -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}{advice}") from None


def _document(place: str, record: Any) -> Document:
    if isinstance(record, Mapping):
        field = next((field for field in _FIELDS if record.get(field) is not None), None)
        if field is None:
            has = ", ".join(repr(key) for key in list(record)[:8] if record[key] is not None)
            raise ValueError(
                f'{place} needs "text", "messages" or "input_ids", and has {has or "no value"}'
            )
        mask = record.get("attention_mask") if field == "input_ids" else None
        if isinstance(mask, Iterable) and 0 in list(mask):
            raise ValueError(f"{place} is padded; give only the tokens under its attention_mask")
        record = record[field]
    if hasattr(record, "tolist"):
        record = record.tolist()
    if isinstance(record, str):
        return Document(place, record)
    if isinstance(record, list) and _is_tokens(record):
        return Document(place, torch.tensor(record, dtype=torch.int64, device="cpu"))
    if isinstance(record, list) and _is_chat(record):
        return Document(place, record)
    raise ValueError(
        f'{place} must be a string, a list of token ids, or a list of messages with "role" and '
        '"content"'
    )


def _is_record(items: list[Any]) -> bool:
    """Whether a list is one record, and not a list of them."""
    return _is_tokens(items) or _is_chat(items)


def _is_tokens(items: list[Any]) -> bool:
    return all(type(item) is int and 0 <= item < 2**63 for item in items)


def _is_chat(items: list[Any]) -> bool:
    return all(
        isinstance(item, dict) and "role" in item and ("content" in item or "tool_calls" in item)
        for item in items
    )
