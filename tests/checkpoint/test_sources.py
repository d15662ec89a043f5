"""A model is found wherever people keep it: in folders of links, on the Hub and in its cache."""

import fnmatch
import json
import shutil
import types

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import blockscale as bs
from blockscale.checkpoint import CheckpointError
from blockscale.checkpoint.files.hub import parse_address
from blockscale.checkpoint.files.source import natural_order
from tests.support.checkpoints import DOWN, config_of, contents, convert, llama, read, weight, write
from tests.support.cli import fails, report

CONFIG = {"model_type": "llama"}
COMMITS = {None: "a" * 40, "v2": "b" * 40}


@pytest.fixture
def source(tmp_path):
    tensors = llama()
    folder = write(tmp_path / "source", dict([tensors.popitem()]), tensors, config=CONFIG)
    (folder / "2_Dense").mkdir()
    for name in ("tokenizer.json", "NOTICE [1]", "2_Dense/pytorch_model.bin", "pytorch_model.bin"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models--org--name"


@pytest.fixture
def hub(source, cache, tmp_path, monkeypatch):
    """org/name is `source`. Its revision v2 has other weights, in a subfolder."""
    write(tmp_path / "v2" / "text" / "encoder", {"w": torch.full((2, 32), 2.0)}, config=CONFIG)
    trees = {COMMITS[None]: source, COMMITS["v2"]: tmp_path / "v2"}

    def model_info(repo, revision, timeout):
        if repo != "org/name" or revision not in COMMITS:
            raise OSError(f"404 for\n{repo}")
        names = contents(trees[COMMITS[revision]])
        siblings = [types.SimpleNamespace(rfilename=name) for name in names]
        return types.SimpleNamespace(sha=COMMITS[revision], siblings=siblings)

    def download(repo, revision, allow_patterns, local_files_only=False):
        if local_files_only:
            raise FileNotFoundError
        snapshot = cache / "snapshots" / COMMITS.get(revision, revision)
        for name, data in contents(trees[snapshot.name]).items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                (snapshot / name).write_bytes(data)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache / "snapshots" / COMMITS[None]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("gpt2", ("gpt2", None, "")),
        ("org/name-1.5/", ("org/name-1.5", None, "")),
        ("org/name@v2/a/b", ("org/name", "v2", "a/b")),
        ("hf://org/name@refs/pr/3/m.safetensors", ("org/name", "refs/pr/3", "m.safetensors")),
        ("huggingface.co/org/name", ("org/name", None, "")),
        ("https://hf.co/org/name?library=transformers#usage", ("org/name", None, "")),
        ("https://huggingface.co/gpt2/tree/main", ("gpt2", "main", "")),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F3/a", ("org/name", "refs/pr/3", "a")),
        ("https://huggingface.co/o/n/resolve/v2/a%20b.st?download=true", ("o/n", "v2", "a b.st")),
        *((path, None) for path in ("./a", "/a/b", "~/a", "a/m.safetensors", "a b", "source/a/b")),
    ],
)
def test_addresses(text, address, source, monkeypatch):
    monkeypatch.chdir(source.parent)
    assert parse_address(text) == address


@pytest.mark.parametrize("url", ["https://example.com/a/b", "https://huggingface.co/datasets/a/b"])
def test_other_addresses_are_refused(url):
    with pytest.raises(CheckpointError, match="not the address of a model"):
        parse_address(url)


def test_an_id_converts_as_its_folder_does_and_fetches_only_what_is_needed(hub, source, tmp_path):
    assert report("inspect", "org/name")["tensors"] == report("inspect", source)["tensors"]
    foretold = convert("org/name", tmp_path / "fetched", "mxfp8", dry_run=True)["files"]
    assert {name for name in contents(hub) if not name.startswith("model")} == {"config.json"}
    assert convert("org/name", tmp_path / "fetched", "mxfp8")["files"] == foretold
    assert convert(source, tmp_path / "local", "mxfp8")["files"] == foretold
    assert contents(tmp_path / "fetched") == contents(tmp_path / "local")
    assert contents(source).keys() - contents(hub).keys() == {"pytorch_model.bin"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("org/name", {"revision": "v2", "subfolder": "text/encoder"}),
        ("org/name/text/encoder", {"revision": "v2"}),
        ("org/name@v2/text", {"subfolder": "encoder/"}),
        ("https://huggingface.co/org/name/tree/v2/text/encoder", {}),
        ("https://huggingface.co/org/name/blob/v2/text/encoder/model.safetensors", {}),
        ("v2", {"subfolder": "text/encoder"}),
    ],
)
def test_revisions_and_subfolders(name, options, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [f"--{key}={value}" for key, value in options.items()]
    assert [entry["name"] for entry in report("inspect", name, *flags)["tensors"]] == ["w"]
    report("convert", name, "out", "--to", "fp16", *flags)
    assert sorted(contents(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert bs.checkpoint.load(name, **options)["w"].unique() == 2
    module = torch.nn.ParameterDict({"w": torch.zeros(2, 32)})
    assert bs.nn.load_quantized(module, name, **options).w.unique() == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/other"], "org/other is no file or folder here"),
        (["org/name/nothing"], "has no nothing"),
        (["org/name/../x"], "leads outside"),
        (["org/name@v2"], "name one of its subfolders: text/encoder"),
        (["org/name@v2", "--revision", "v3"], "names the revision v2, not v3"),
        ([".", "--revision", "v2"], "only Hugging Face has revisions"),
        ([".", "--subfolder", "nothing"], "nothing: no such file or folder"),
    ],
)
def test_a_wrong_place(arguments, message, hub):
    assert message in fails("inspect", *arguments)


def test_what_transformers_has_cached_is_enough_offline(source, cache, tmp_path):
    snapshot = cache / "snapshots" / COMMITS[None]
    for folder in (snapshot, cache / "blobs", cache / "refs", cache / "trees"):
        folder.mkdir(parents=True)
    (cache / "refs" / "main").write_text(snapshot.name)
    # The cached listing names files that were never fetched.
    tree = {name: {"size": 1, "blob_id": "0"} for name in contents(source)}
    listing = {"format_version": 1, "files": tree}
    (cache / "trees" / f"{snapshot.name}.json").write_text(json.dumps(listing))
    for number, path in enumerate((*source.glob("model*"), source / "config.json")):
        shutil.copyfile(path, cache / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert bs.checkpoint.load("org/name").keys() == read(source).keys()
    assert "only its cached files" in convert("org/name", tmp_path / "out", "fp32")["notes"][-1]
    assert config_of(tmp_path / "out") == CONFIG
    assert "could not be fetched" in fails("inspect", "org/name", "--revision", "v2")


@pytest.mark.parametrize("kind", ["entries", "files", "store", "tokenizer"])
def test_a_folder_of_links(kind, source, tmp_path):
    convert(source, tmp_path / "expected", "mxfp8")
    links = shutil.copytree(source, tmp_path / "links")
    (tmp_path / "store").mkdir()
    names = [path.name for path in source.iterdir()] if kind == "entries" else contents(source)
    for number, name in enumerate(["tokenizer.json"] if kind == "tokenizer" else names):
        moved = (links / name).rename(tmp_path / "store" / str(number))
        (links / name).symlink_to(moved if kind == "store" else source / name)
    convert(links, tmp_path / "out", "mxfp8")
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))
    with pytest.raises(CheckpointError, match="holds the source"):
        convert(links, tmp_path / "store" if kind == "store" else source, "mxfp8", overwrite=True)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "../private/key") for name in ("notes", "config.json", "head.safetensors")),
        ("docs", "../private"),
        ("docs", ".."),
        ("notes", ".env"),
    ],
)
def test_a_link_to_what_is_no_model_is_not_copied(name, target, source, tmp_path):
    (tmp_path / "private").mkdir()
    for path in (tmp_path / "private" / "key", source / ".env"):
        path.write_text('{"password": "1"}')
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to(target)
    with pytest.raises(CheckpointError, match=f"'{name}' leads outside the model's folder"):
        convert(source, tmp_path / "out", "fp16")


def test_a_lone_shard_is_read_and_not_converted(source, tmp_path):
    shard = source / "model-00001-of-00002.safetensors"
    assert list(bs.checkpoint.load(shard)) == [DOWN + ".weight"]
    assert "is one shard" in fails("convert", shard, tmp_path / "out", "--to", "mxfp8")
    index = source / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, "mlp.safetensors"))
    shard = shard.rename(source / "mlp.safetensors")
    assert "is one shard" in fails("convert", shard, tmp_path / "o.safetensors", "--to", "fp16")


def test_an_index_that_adds_to_the_single_file_counts_and_a_stale_one_does_not(tmp_path):
    source = write(tmp_path / "source", {"a": weight(2)})
    save_file({"b": weight(2)}, source / "mtp.safetensors")
    for shard, expected in (("mtp", ["a", "b"]), ("deleted", ["a"])):
        index = {"weight_map": {"a": "model.safetensors", "b": f"{shard}.safetensors"}}
        (source / "model.safetensors.index.json").write_text(json.dumps(index))
        assert list(bs.checkpoint.load(source)) == expected


def test_a_file_beside_a_config_that_is_not_its_own(tmp_path):
    plain = write(tmp_path / "plain", llama(), config=CONFIG | {"architectures": ["Llama"]})
    convert(plain, tmp_path / "quantized", "mxfp8")
    convert(plain / "model.safetensors", small := plain / "model.q.safetensors", "mxfp8")
    assert bs.checkpoint.load(small)[DOWN + ".weight"].format.name == "mxfp8"
    original = shutil.copy(plain / "model.safetensors", tmp_path / "quantized" / "old.safetensors")
    assert bs.checkpoint.load(original).keys() == llama().keys()
    saved = tmp_path / "quantized" / "saved.safetensors"
    bs.checkpoint.save({"q": bs.quantize(weight(2, 32), "nvfp4")}, saved)
    assert bs.checkpoint.load(saved)["q"].format.name == "nvfp4"
    for text in ('{"editor": "vi"}', "// settings"):
        (original.parent / "config.json").write_text(text)
        convert(original, tmp_path / "out", "fp16", overwrite=True)
        assert list(contents(tmp_path / "out")) == ["old.safetensors"]


def test_natural_order():
    names = ["a", "a.2", "a.2.b9", "a.2.b10", "a.10", "a.b", "a_0"]
    assert sorted(set(names), key=natural_order) == names
