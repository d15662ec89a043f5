"""From the user's files to windows of tokens, and the `evaluate` command."""

import io
import json

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.hf.helpers import original, transformers  # isort: skip
import tokenizers

from blockscale.checkpoint.model import open_model
from blockscale.hf import texts
from blockscale.hf.windows import Tokenizer
from tests.support.checkpoints import convert
from tests.support.cli import fails, report, run

LETTERS = ["?", "^", "\n", " ", *"abcdefghijklmnopqrstuvwxyz:"]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its tokens are letters, and its BOS is ^."""
    folder = original(tmp_path_factory.mktemp("letters"), hidden_size=64, intermediate_size=64)
    vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    letters.post_processor = tokenizers.processors.TemplateProcessing("^ $A", None, [("^", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="^")
    tokenizer.chat_template = "^{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def spelled(source, text, length=100, most=100):
    tokenizer = Tokenizer([open_model(source)], trust_remote_code=False)
    windows, is_cut = tokenizer.windows(texts.documents(text), length, most)
    return ["".join(LETTERS[token] for token in window) for window in windows] + ["..."] * is_cut


def test_windows_start_with_one_bos_and_span_no_documents(source):
    assert spelled(source, ["abcdefg", "", "h"], length=4) == ["^abc", "^def", "^g", "^h"]
    assert spelled(source, [CHAT, {"messages": CHAT}], length=9) == ["^u:hi a:y", "^es "] * 2
    assert spelled(source, torch.tensor([[4, 5, 6]]), length=2) == ["ab"]
    assert spelled(source, [4, 5]) + spelled(source, CHAT) == ["ab", "^u:hi a:yes "]


@pytest.mark.parametrize(
    ("records", "options", "expected"),
    [
        (["ab", "c", "d"], {}, ["^ab", "^c", "^d"]),
        ([{"text": "ab", "id": 1}, {"text": "c", "id": 2}], {}, ["^ab", "^c"]),
        ([{"text": "ab"}, {"messages": CHAT}], {"collate_fn": list}, ["^ab", "^u:hi a:yes "]),
        ([CHAT, CHAT], {"collate_fn": tuple}, ["^u:hi a:yes "] * 2),
        (TensorDataset(torch.tensor([[4, 5], [6, 7], [8, 9]])), {}, ["ab", "cd", "ef"]),
    ],
)
def test_a_loaders_batches_read_like_their_records(records, options, expected, source):
    assert spelled(source, DataLoader(records, 2, **options)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DataLoader([{"input_ids": [4, 5]}, {"input_ids": [6, 7]}], 2), "rows, columns or labels"),
        (DataLoader([{"messages": CHAT}] * 2, 2), 'messages with "role"'),
        ([{"messages": ["hi", "yes"]}], 'messages with "role"'),
        ("Some text", "goes in a list"),
        (io.StringIO('{"text": "ab"}'), "an open file"),
        (type("Table", (list,), {"columns": ["prompt"]})(["prompt"]), "a table"),
    ],
)
def test_what_would_be_misread_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        list(texts.documents(text))


def test_half_a_surrogate_pair_is_named(source):
    with pytest.raises(ValueError, match=r"text\[1\] cannot be tokenized.*position 2: surrogates"):
        spelled(source, ["ab", "cd\ud83d"])


def test_the_limit_is_exact_and_tells_whether_text_is_left(source):
    assert spelled(source, ["abc", "def"], most=8) == ["^abc", "^def"]
    assert spelled(source, ["abc", "def"], most=6) == ["^abc", "^d", "..."]
    assert spelled(source, ["abc", "def"], most=4) == ["^abc", "..."]
    assert spelled(source, ["ab" * 10**6], most=5) == ["^abab", "..."]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "ab\ncd\n", ["^ab\ncd"]),
        ("a.jsonl", '{"id": 1, "text": "ab"}\n"c\u2028d"\n', ["^ab", "^c?d"]),
        ("A.JSONL", json.dumps({"messages": CHAT}) + "\n\n[4, 5]", ["^u:hi a:yes ", "ab"]),
        ("a.json", json.dumps([{"text": "ab"}, "cd"], indent=2), ["^ab", "^cd"]),
        ("a.json", json.dumps(CHAT), ["^u:hi a:yes "]),
    ],
)
def test_a_file_from_windows_reads_like_a_clean_one(name, content, expected, source, tmp_path):
    for saved in (content, "\ufeff\r\n" + content.replace("\n", "\r\n") + "\r\n"):
        (tmp_path / name).write_bytes(saved.encode())
        assert spelled(source, tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é".encode("latin-1"), "not UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"a" * 101, "which is the limit"),
        ("a.jsonl", b'"a"\n\n{"text": ', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 needs \"text\".* and has 'body'"),
        ("a.jsonl", b'{"messages": [{"from": "a"}]}', 'messages with "role"'),
        ("a.txt", b'{"id": 1, "text": "a"}\n', "starts like a JSON record"),
        ("a.jsonl", b'{"input_ids": [4, 0], "attention_mask": [1]}', "a 0 or a 1 for each"),
        ("a.json", b'"a"\n"b"', "is named .jsonl"),
        ("a.jsonl", b'[\n  "a"\n]', "is named .json$"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "uncompressed"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(texts.documents(tmp_path / name))


def test_the_command_prints_the_figures_of_its_report(source, tmp_path):
    convert(source, tmp_path / "[b]", "fp8_row", activations=True)
    arguments = "evaluate", tmp_path / "[b]", "--against", source, "--max-tokens", 200
    figures, printed = report(*arguments), run(*arguments, "--by-layer").stdout
    assert (figures["tokens"], figures["formats"]) == (200, {"fp8_row": 14})
    assert f"KL divergence: {figures['kl_divergence']:.4g} nats" in printed
    for text in ("[b] (fp8_row)", "the first 200 tokens", "model.layers.1", "Not modelled"):
        assert text in printed
    assert "'none.txt' is none" in fails(*arguments, "--text", "none.txt")


def test_the_plot_has_the_layers_and_keeps_names_as_text(source, tmp_path):
    pytest.importorskip("matplotlib")
    convert(source, tmp_path / "$a^$", "nvfp4")
    arguments = "evaluate", tmp_path / "$a^$", "--against", source, "--max-tokens", 50
    assert len(report(*arguments, "--plot", tmp_path / "a.svg")["layers"]) == 2
    picture = (tmp_path / "a.svg").read_text()
    assert "model.layers.1" in picture and "$a^$: KL divergence" in picture
    assert "a picture's type" in fails(*arguments, "--plot", tmp_path / "a.txt")
