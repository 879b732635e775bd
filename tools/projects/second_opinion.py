"""Use an environment as a project would: import the packages that are named as arguments, and train.

This is the check on dsenv's proof, so it shares no code with that, and does things another way where it can.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

NOT_FOR_USERS = {"test", "tests", "docs", "examples", "scripts", "benchmarks", "tools", "setup", "bin"}
TEXT = "the quick brown fox jumps over the lazy dog"


def modules_of(package: str) -> list[str]:
    paths = [file.parts for file in importlib.metadata.files(package) or ()]
    tops = {parts[0] for parts in paths if len(parts) == 2 and parts[1] == "__init__.py"}
    tops |= {parts[0][:-3] for parts in paths if len(parts) == 1 and parts[0].endswith(".py")}
    return sorted(top for top in tops - NOT_FOR_USERS if top.isidentifier() and not top.startswith("_"))


def succeeds(*arguments: str) -> bool:
    return subprocess.run([sys.executable, *arguments]).returncode == 0


def lacks_only_a_driver(module: str) -> bool:
    ended = subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True, text=True)
    return "CUDA driver version is insufficient" in ended.stderr and not os.path.exists("/dev/nvidiactl")


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def deepspeed_runs_here() -> bool:
    import torch

    release = importlib.metadata.version("deepspeed").split(".")
    return bool(torch.cuda.is_available()) or [int(part) for part in release[:2]] >= [0, 15]


def train_with_transformers() -> list[float]:
    import transformers

    options: dict[str, Any] = {}
    if deepspeed_runs_here():
        zero = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}}
        with open("ds.json", "w") as file:
            json.dump({"train_batch_size": "auto", "gradient_accumulation_steps": "auto", **zero}, file)
        options["deepspeed"] = "ds.json"
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=20,
        learning_rate=5e-3,
        logging_steps=5,
        gradient_accumulation_steps=2,
        report_to="none",
        **options,
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, n_embd=16, n_layer=2, n_head=2))
    if has("peft"):
        import peft

        model = peft.get_peft_model(
            model,
            peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn", "c_fc"], lora_alpha=64, lora_dropout=0.1),
        )
    rows: Any = [{"input_ids": list(TEXT.encode()), "labels": list(TEXT.encode())}] * 64
    if has("datasets"):
        import datasets

        with open("rows.json", "w") as file:
            json.dump(rows, file)
        rows = datasets.Dataset.from_json("rows.json", cache_dir="cache")
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def train_with_lightning() -> list[float]:
    import torch

    lightning = importlib.import_module("pytorch_lightning")
    losses = []

    class Counter(lightning.LightningModule):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.table = torch.nn.Embedding(8, 8)

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            loss = torch.nn.functional.cross_entropy(self.table(batch), (batch + 1) % 8)
            losses.append(loss.item())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=1)

    lightning.Trainer(max_epochs=5, logger=False).fit(Counter(), torch.utils.data.DataLoader(torch.arange(8), 8))
    return losses


def train_with_deepspeed() -> list[float]:
    import deepspeed
    import torch

    table = torch.nn.Embedding(8, 8)
    optimizer = torch.optim.Adam(table.parameters(), lr=0.1)
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 1, "reduce_bucket_size": 5000}}
    engine = deepspeed.initialize(model=table, optimizer=optimizer, config=config)[0]
    batch = torch.arange(8, device=engine.device)
    losses = []
    for _ in range(5):
        loss = torch.nn.functional.cross_entropy(engine(batch), (batch + 1) % 8)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train(framework: str) -> None:
    if framework != "lightning" and deepspeed_runs_here():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    losses = globals()[f"train_with_{framework}"]()
    assert losses[-1] < losses[0], losses


def main(packages: list[str]) -> int:
    modules = sorted({module for package in ("deepspeed", *packages) for module in modules_of(package)})
    broken = []
    if not succeeds("-c", "import " + ", ".join(modules)):
        broken = [module for module in modules if not succeeds("-c", f"import {module}")]
    for_gpus = [module for module in broken if lacks_only_a_driver(module)]
    failed = [f"import {module}" for module in broken if module not in for_gpus]
    frameworks = {
        "transformers": has("transformers") and has("accelerate"),
        "lightning": has("pytorch_lightning"),
        "deepspeed": deepspeed_runs_here(),
    }
    trained = [name for name, is_there in frameworks.items() if is_there]
    failed += [f"training with {name}" for name in trained if not succeeds(SCRIPT, "--train", name)]
    good = [f"{len(modules) - len(broken)} modules import", *(f"{module} needs a GPU" for module in for_gpus)]
    good.append(f"trains with {', '.join(trained) or 'nothing'}")
    print("verdict:", ", ".join(failed) or "; ".join(good))
    return int(bool(failed))


SCRIPT = os.path.abspath(__file__)
if __name__ == "__main__":
    sys.path.pop(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if sys.argv[1] == "--train":
            train(sys.argv[2])
        else:
            sys.exit(main(sys.argv[1:]))
