"""Evaluates the checkpoints of a hand-written training loop. Run it as `python examples/training/loop.py [MODEL]`."""

import random
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from evalsweep import Session, Sweep

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
chance = random.Random(0)


def report(outcome):
    print(outcome.step, {row["task"]: row["value"] for row in outcome.scores if row["main"]})


sweep = Sweep(tasks=["demo_sums"], include_path=Path(__file__).parent.parent / "tasks")
with Session(sweep, on_outcome=report) as session:
    for step in range(1, 31):
        a, b = chance.randrange(100), chance.randrange(100)
        tokens = tokenizer(f"{a} + {b} = {a + b}\n", return_tensors="pt").input_ids
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            folder = f"runs/loop/step-{step}"
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            session.submit(folder)
            shutil.rmtree(f"runs/loop/step-{step - 10}", ignore_errors=True)
