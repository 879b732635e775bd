"""transformers' Trainer, with datasets, peft and trl where they are installed."""

from __future__ import annotations

import copy
from importlib.util import find_spec
from typing import Any, Callable

from ..training import ACCUMULATION, BATCH, RATE, SAVED_STEP, STEPS, WIDTH, Run, Setup, accepted, become_rank_0, judge
from .with_accelerate import start_accelerate

RUNS = [
    Run("Trainer", "train", needs=("transformers",), uses=("accelerate", "datasets"), zero_stage=3),
    Run("peft or trl", "fine_tune", needs=("peft", "trl"), uses=("transformers", "accelerate", "datasets")),
]
_WORDS = ["<pad>", "<end>", "one", "two", "three", "four", "five", "six"]
_TOKENS = [2, 3, 4, 5, 6, 7]
_ROWS = STEPS * ACCUMULATION * BATCH
_FIRST_ON_ACCELERATE = (4, 29)


def train(setup: Setup) -> str:
    """Train all of a model's weights."""
    if not _start(setup):
        return _without_trainer(setup, _load_model())
    import transformers

    def trainer() -> Any:
        arguments = _arguments(transformers.TrainingArguments, setup)  # these come first, for ZeRO-3 to see the model
        return transformers.Trainer(model=_load_model(), args=arguments, train_dataset=_token_rows())

    return _train_and_resume(setup, trainer)


def fine_tune(setup: Setup) -> str:
    """Train LoRA weights with peft, by trl's SFTTrainer. Where one of the two is missing, do without it."""
    if not _start(setup):
        return _without_trainer(setup, _with_lora(_load_model()))
    import transformers

    def plain_trainer() -> Any:
        arguments = _arguments(transformers.TrainingArguments, setup)
        return transformers.Trainer(model=_with_lora(_load_model()), args=arguments, train_dataset=_token_rows())

    has_sft = find_spec("trl") and "SFTTrainer" in dir(__import__("trl"))
    return _train_and_resume(setup, (lambda: _sft_trainer(setup)) if has_sft else plain_trainer)


def _start(setup: Setup) -> bool:
    """Save a tiny model, set the process up, and return whether Trainer can be used."""
    import transformers

    _save_model()
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _FIRST_ON_ACCELERATE:
        if not setup.gpu:
            setup.without_deepspeed(f"transformers {transformers.__version__} can do that only on a GPU")
        if setup.config:
            become_rank_0()
        return True
    if find_spec("accelerate"):
        start_accelerate(setup)
    return bool(find_spec("accelerate"))


def _save_model() -> None:
    import torch
    import transformers

    sizes = {"vocab_size": len(_WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    if "LlamaConfig" in dir(transformers):
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1, **heads, **sizes
        )
    else:
        config = transformers.GPT2Config(
            n_embd=WIDTH, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes
        )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")


def _load_model() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("model")


def _with_lora(model: Any) -> Any:
    if not find_spec("peft"):
        return model
    import peft

    layers = ["c_attn"] if model.config.model_type == "gpt2" else ["q_proj", "v_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, lora_dropout=0.0, target_modules=layers)
    return peft.get_peft_model(model, config)


def _token_rows() -> Any:
    rows = [{"input_ids": _TOKENS, "labels": _TOKENS}] * _ROWS
    if not find_spec("datasets"):
        return rows
    import datasets

    tokens = datasets.Dataset.from_dict({"input_ids": [_TOKENS] * _ROWS})
    return tokens.map(lambda row: {"labels": row["input_ids"]})


def _tokenizer() -> Any:
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(_WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", model_input_names=inputs
    )


def _sft_trainer(setup: Setup) -> Any:
    import datasets
    import transformers
    import trl

    text_options = {"dataset_text_field": "text", "max_seq_length": 16}
    if "SFTConfig" in dir(trl):
        arguments = _arguments(trl.SFTConfig, setup, **text_options)
        options = {}
    else:
        arguments = _arguments(transformers.TrainingArguments, setup)
        options = text_options
    tokenizer = _tokenizer()
    by_name = accepted(trl.SFTTrainer.__init__, processing_class=tokenizer) or {"tokenizer": tokenizer}
    texts = datasets.Dataset.from_dict({"text": [" ".join(_WORDS[2:])] * _ROWS})
    return trl.SFTTrainer(model=_with_lora(_load_model()), args=arguments, train_dataset=texts, **by_name, **options)


def _arguments(kind: Any, setup: Setup, **more: Any) -> Any:
    wanted = accepted(
        kind,
        output_dir="output",
        max_steps=STEPS,
        save_steps=SAVED_STEP,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=RATE,
        warmup_steps=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=[],
        gradient_checkpointing=False,
        fp16=setup.is_enabled("fp16"),
        bf16=setup.is_enabled("bf16"),
        **more,
    )
    if setup.config:
        wanted.update(deepspeed=copy.deepcopy(setup.config), local_rank=0)
    return kind(**wanted)


def _train_and_resume(setup: Setup, make_trainer: Callable[[], Any]) -> str:
    def losses_of(**options: Any) -> list[float]:
        trainer = make_trainer()
        trainer.train(**options)
        if setup.config and not (trainer.deepspeed or hasattr(trainer.model_wrapped, "zero_optimization")):
            raise RuntimeError("Trainer was given a DeepSpeed config, and trained without DeepSpeed")
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = losses_of()
    resumed = losses_of(resume_from_checkpoint=f"output/checkpoint-{SAVED_STEP}")
    return judge(setup, losses, resumed[SAVED_STEP:])  # the checkpoint brings the earlier steps' losses along


def _without_trainer(setup: Setup, model: Any) -> str:
    """Train in a loop of our own. Many projects use transformers' models and not its Trainer."""
    import torch

    setup.gaps.append("transformers' Trainer: it needs accelerate, so add that if you use Trainer")
    tokens = torch.tensor([_TOKENS])
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    losses = []
    for _ in range(STEPS):
        loss = model(input_ids=tokens, labels=tokens).loss
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"training did not lower the loss: {losses}")
    return f"only its model, in a plain loop; loss {losses[0]:.3f} to {losses[-1]:.3f}"
