"""Trains LoRA adapters on a frozen, packed model with peft and Hugging Face's Trainer.

    python examples/qlora.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt adapter

It needs the extra `hf`. A quantized checkpoint is loaded as it is, and any other is cast to
`--format` while it loads. On a CPU, add `--context 64 --steps 20`.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import blockscale.hf


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("output", type=Path, help="a new folder, for the adapter")
    numbers = {"rank": 16, "steps": 200, "batch": 4, "context": 1024, "lr": 2e-4}
    for name, default in {"format": "nvfp4", **numbers}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    if options.output.is_file() or any(options.output.glob("*")):
        parser.error(f"{options.output} exists, and is not an empty folder")
    return options


def load(name: str, format: str, device: str) -> torch.nn.Module:
    if hasattr(AutoConfig.from_pretrained(name), "quantization_config"):
        return blockscale.hf.from_pretrained(name, device=device)
    config = blockscale.hf.BlockscaleConfig(format)
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map=device)


def main() -> None:
    options = parse()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.context:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --context")
    windows = tokens.unfold(0, options.context, options.context)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=options.rank, lora_alpha=options.rank, target_modules="all-linear"
    )
    model = get_peft_model(load(options.model, options.format, device), lora)
    model.print_trainable_parameters()

    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.lr,
        bf16=True,
        use_cpu=device == "cpu",
        logging_steps=0.1,
        save_strategy="no",
    )
    examples = [{"input_ids": window, "labels": window} for window in windows]
    trainer = Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    print(f"mean loss {trainer.train().training_loss:.4f}")
    trainer.save_model()


if __name__ == "__main__":
    main()
