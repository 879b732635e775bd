"""Teach a small GPT-2 to count."""

import argparse

import torch
from rich.console import Console
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--deepspeed")
    parser.add_argument("--max_steps", type=int, default=20)
    options, _ = parser.parse_known_args()

    arguments = TrainingArguments(
        output_dir="out",
        overwrite_output_dir=True,
        deepspeed=options.deepspeed,
        max_steps=options.max_steps,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2))
    counts = [torch.arange(start, start + 8) for start in range(24)]
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in counts])
    trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Console().print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")


if __name__ == "__main__":
    main()
