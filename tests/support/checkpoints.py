import json
import shutil
import warnings

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import blockscale as bs
from tests.support.helpers import DATA

SAMPLES = DATA / "checkpoints"
QUANTIZED = sorted(path.parent.name for path in SAMPLES.glob("*/expected.safetensors"))
LAYER = "model.layers.0."
DOWN, KEY, VALUE = (LAYER + n for n in ("mlp.down_proj", "self_attn.k_proj", "self_attn.v_proj"))


def convert(source, destination, to, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bs.checkpoint.ConversionWarning)
        return bs.checkpoint.convert(source, destination, to, **options)


def actions(report):
    return {entry["name"]: entry["reason"] or entry["action"] for entry in report["tensors"]}


def read(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def decode(folder, to="fp32"):
    output = folder.with_name(folder.name + "-decoded")
    convert(folder, output, to, overwrite=True)
    return read(output)


def write(folder, *shards, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for name, shard in zip(names, shards, strict=True):
        save_file(shard, folder / name, {"format": "pt"})
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def edited(sample, tmp_path, tensors=None, quantization=None):
    """A copy of a sample, after these functions have changed its tensors and its config."""
    folder = shutil.copytree(SAMPLES / sample, tmp_path / sample)
    with safe_open(SAMPLES / sample / "model.safetensors", "pt") as file:
        stored, metadata = load_file(SAMPLES / sample / "model.safetensors"), file.metadata()
    config = config_of(folder)
    if tensors:
        tensors(stored)
    if quantization:
        quantization(config["quantization_config"])
    save_file(stored, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def weight(*shape):
    return (0.05 * torch.randn(shape)).bfloat16()


def llama(width=128, layers=1):
    """The tensors of a small decoder."""
    tensors = {"model.embed_tokens.weight": weight(64, width), "lm_head.weight": weight(64, width)}
    for n in range(layers):
        tensors[f"model.layers.{n}.input_layernorm.weight"] = weight(width)
        for name in (
            "self_attn.q",
            "self_attn.k",
            "self_attn.v",
            "self_attn.o",
            "mlp.gate",
            "mlp.up",
        ):
            tensors[f"model.layers.{n}.{name}_proj.weight"] = weight(128, width)
        tensors[f"model.layers.{n}.mlp.down_proj.weight"] = weight(width, 128)
    return tensors


def assert_within_a_step(actual, expected):
    """Of bf16."""
    assert actual.shape == expected.shape
    torch.testing.assert_close(actual.float(), expected.float(), rtol=2**-7, atol=0)
