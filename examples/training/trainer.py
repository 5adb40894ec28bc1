"""Fine-tunes a small model on sums, and evaluates each checkpoint while training goes on.

Run it from the repository's root. It takes any of the Trainer's arguments:

    python examples/training/trainer.py --output_dir runs/sums
    torchrun --nproc-per-node 2 examples/training/trainer.py --output_dir runs/sums
"""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

from evalsweep import EvalCallback

TASKS = Path(__file__).parent.parent / "tasks"


@dataclass
class Start:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    eval_devices: str | None = None
    """These GPUs evaluate, as in 6,7. Keep them from the trainer with CUDA_VISIBLE_DEVICES."""


parser = HfArgumentParser([Start, TrainingArguments])
parser.set_defaults(max_steps=30, save_steps=10, save_total_limit=1, logging_steps=5, learning_rate=1e-4)
start, arguments = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(start.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
chance = random.Random(0)
pairs = [(chance.randrange(100), chance.randrange(100)) for _ in range(1000)]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(start.model, dtype=torch.float32),
    arguments,
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(f"{a} + {b} = {a + b}\n") for a, b in pairs],
    processing_class=tokenizer,
)
trainer.add_callback(
    EvalCallback(
        tasks=["demo_sums", "demo_capitals"],
        include_path=TASKS,
        devices=start.eval_devices,
        keep_best=True,
        stop_after_regressions=2,
    )
)
trainer.train(arguments.resume_from_checkpoint)
