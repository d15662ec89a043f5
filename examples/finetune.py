"""Fine-tunes a transformers model on a text file with Hugging Face's Trainer, in low precision.

    python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt tuned
    torchrun --nproc-per-node 2 examples/finetune.py MODEL book.txt tuned --recipe fp8_row

It needs transformers and accelerate. The result is an ordinary checkpoint, which loads without
blockscale. On a CPU, add `--context 64 --steps 20`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import blockscale as bs
from blockscale.nn.recipes import RECIPES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--recipe", choices=["bf16", *RECIPES], default="fp8", help="%(default)s")
    for name, default in {"steps": 200, "batch": 4, "context": 1024, "lr": 5e-5}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    if options.output.is_file() or any(options.output.glob("*")):
        parser.error(f"{options.output} exists, and is not an empty folder")
    return options


def main() -> None:
    options = parse()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.context:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --context")
    windows = tokens.unfold(0, options.context, options.context)

    # fp32 parameters keep small updates. The Trainer's autocast runs the model in bf16.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.recipe != "bf16":
        bs.nn.convert(model, options.recipe)  # the one line
        print(bs.nn.summary(model))

    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.lr,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=0.1,
        save_strategy="no",
    )
    examples = [{"input_ids": window, "labels": window} for window in windows]
    trainer = Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    print(f"{options.recipe}: mean loss {trainer.train().training_loss:.4f}")
    trainer.save_model()


if __name__ == "__main__":
    main()
