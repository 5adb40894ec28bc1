"""Trains the tiny model with three of TRL's trainers, as `python -m support.trl_training MODEL EVALUATION`."""

import json
import shutil
import sys
from pathlib import Path

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from evalsweep import EvalCallback

PROMPTS = [f"What is {number} + 3?" for number in range(16)]
SETTINGS = {"max_steps": 4, "save_steps": 2, "save_total_limit": 1, "per_device_train_batch_size": 2}
SETTINGS |= {"learning_rate": 0.01, "use_cpu": True, "bf16": False, "disable_tqdm": True}


class Proof(TrainerCallback):
    """Keeps a copy of each checkpoint, which the trainer does not rotate away."""

    def on_save(self, args, state, control, **_):
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}")
        shutil.copytree(saved, "proof" / saved)


def trainers(model):
    yield trl.SFTTrainer(
        model,
        args=trl.SFTConfig("sft", report_to=["wandb"], **SETTINGS),
        train_dataset=Dataset.from_dict({"text": PROMPTS}),
    )
    yield trl.DPOTrainer(
        model,
        args=trl.DPOConfig("dpo", **SETTINGS),
        train_dataset=Dataset.from_list([{"prompt": text, "chosen": " yes", "rejected": " no"} for text in PROMPTS]),
        peft_config=LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    yield trl.GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [float(sum(text.encode())) for text in completions],
        args=trl.GRPOConfig("grpo", num_generations=2, max_completion_length=6, **SETTINGS),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
    )


if __name__ == "__main__":
    for trainer in trainers(sys.argv[1]):
        trainer.add_callback(Proof())
        trainer.add_callback(EvalCallback(**json.loads(sys.argv[2])))
        trainer.train()
