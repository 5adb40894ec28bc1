"""Trains the tiny model with a real `Trainer`, in a test's process or as `python -m support.training SETTINGS`."""

import hashlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from evalsweep import EvalCallback
from evalsweep.orchestrator.history.rows import run_rows
from support.user import wait_for


class Tracker(TrainerCallback):
    """Notes each score with its step, as a user's own tracker would, and takes none once it is closed."""

    is_closed = False

    def on_log(self, args, state, control, logs, **_):
        if any(name.startswith("eval_") for name in logs) and not self.is_closed:
            with Path("tracked").open("a") as tracked:
                tracked.write(json.dumps(logs | {"step": state.global_step, "rank": args.process_index}) + "\n")

    def on_train_end(self, *_, **__):
        self.is_closed = True


class WatchedTrainer(Trainer):
    """Keeps a proof of each checkpoint, and tells the scripted engine its skill. It can be slowed down, or die."""

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        if not self.args.should_save:
            return
        name = f"checkpoint-{self.state.global_step}"
        proof = shutil.copytree(Path(self.args.output_dir, name), Path("proof", name), dirs_exist_ok=True)
        if skills := self.plan.get("skills"):
            known = json.loads(file.read_text()) if (file := Path("skills.json")).exists() else {}
            weights = hashlib.sha256((proof / "model.safetensors").read_bytes()).hexdigest()
            file.write_text(json.dumps(known | {weights: skills[self.state.global_step // 2 - 1]}))

    def training_step(self, *arguments, **more):
        if self.plan.get("is_slow") and self.args.should_save:
            wait_for(lambda: all(future.done() for future in self.evaluation._futures))
        if self.state.global_step == self.plan.get("dies_at"):
            wait_for(lambda: run_rows(Path(".evalsweep").absolute())[0]["requests"]["done"] == 10)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(*arguments, **more)


def train(model, evaluation, *, resume=False, arguments=(), **plan):
    """Saves every second step, and keeps one checkpoint."""
    settings = {"output_dir": "math", "max_steps": 6, "save_steps": 2, "save_total_limit": 1, "logging_steps": 1}
    settings |= {"learning_rate": 0.01, "per_device_train_batch_size": 1, "use_cpu": True, "disable_tqdm": True}
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="</s>")
    rows = [tokenizer.encode(f"What is {number} + 3?\nAnswer: {number + 3}") for number in range(64)]
    trainer = WatchedTrainer(
        AutoModelForCausalLM.from_pretrained(model),
        TrainingArguments(**settings | dict(arguments)),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
        callbacks=[Tracker()],
    )
    trainer.plan, trainer.evaluation = plan, EvalCallback(**evaluation)
    trainer.add_callback(trainer.evaluation)
    trainer.train(resume)
    Path(f"ended-{trainer.args.process_index}").write_text(str(trainer.state.global_step))
    return trainer


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
