"""The Python examples of each page run in order, in one namespace."""

import re
from pathlib import Path

import pytest
import torch

import blockscale as bs
from tests.support.checkpoints import SAMPLES, convert

ROOT = Path(__file__).parents[1]
#: What no CPU can stand in for.
NEEDS_A_GPU = re.compile(r"torch\.cuda\.|_scaled_mm")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


def _cases():
    for page in PAGES:
        needs = [bool(NEEDS_A_GPU.search(example)) for example in examples(page)]
        if not all(needs):
            yield pytest.param(page, "cpu", id=page.stem)
        if any(needs):
            yield pytest.param(page, "cuda", id=f"{page.stem}-cuda", marks=pytest.mark.cuda)


def convert_a_model(destination):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(SAMPLES / "original-llama-bf16")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("original")
    convert("original", destination, "nvfp4")


@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
@pytest.mark.parametrize(("page", "where"), list(_cases()))
def test_the_examples_run(page, where, one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "smol-nvfp4" in "".join(examples(page)):
        convert_a_model("smol-nvfp4")
    namespace = {"torch": torch, "bs": bs}
    for example in examples(page):
        if where == "cuda" or not NEEDS_A_GPU.search(example):
            exec(compile(example.replace('"cuda"', f'"{where}"'), page.name, "exec"), namespace)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(
            r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            text = (page.parent / path if path else page).read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.M)
            slugs = [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings]
            assert not anchor or anchor in slugs, f"{page.name} links to {path}#{anchor}"
