"""Builds a tiny random model and a small dataset on the spot."""

import json
import os
import random
import shutil
import time

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "max_position_embeddings": 2048, "initializer_range": 0.1}


def build_tokenizer(*, sentencepiece=False):
    """Like Llama's, it adds BOS itself, and its chat template writes one too."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = (
        pre_tokenizers.Metaspace() if sentencepiece else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    core.decoder = decoders.Metaspace() if sentencepiece else decoders.ByteLevel()
    text = [f"What is {n} + {n + 1}?\nAnswer: Then {n} and 3 made yes no user assistant" for n in range(40)]
    alphabet = [] if sentencepiece else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(text, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def build_model(folder, *, seed=0, family="Llama", **settings):
    import torch
    import transformers

    config = getattr(transformers, f"{family}Config")(
        vocab_size=320, bos_token_id=0, eos_token_id=1, **SIZES | settings
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Lone bytes are rarely text, and backends differ on how they decode those.
        tokenizer = build_tokenizer()
        model.get_output_embeddings().weight[[n for n in range(320) if not tokenizer.decode([n]).isascii()]] *= 0.01
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_sums(mirror):
    pairs = random.Random(0).sample([(a, b) for a in range(1, 40) for b in range(1, 40)], 70)
    folder = mirror / "tests" / "sums" / "default"
    folder.mkdir(parents=True)
    for split, rows in (("test", pairs[:50]), ("train", pairs[50:])):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in rows))
    return mirror


def copy(model, folder, *, change=0):
    """A copy, with the lowest bits of one weight changed if `change` is not 0."""
    shutil.copytree(model, folder)
    if change:
        change_weight(folder, change)
    return folder


def training_run(model, folder, steps):
    """Distinct checkpoints, written an hour ago."""
    checkpoints = [copy(model, folder / f"step_{step}", change=1 + step % 250) for step in steps]
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - 3600,) * 2)
    return checkpoints


def change_weight(folder, change=1):
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        changed = weights.read(1)[0] ^ change
        weights.seek(-4, 2)
        weights.write(bytes([changed]))


def drop_tensor(folder, name):
    from safetensors.torch import load_file, save_file

    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items() if key != name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def teach(folder, replies):
    """Trains the model until it answers each of these prompts with its reply, and by a wide margin."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    lessons = [
        [torch.tensor([tokenizer.encode(text, add_special_tokens=False)]) for text in (prompt, reply + "</s>")]
        for prompt, reply in replies.items()
    ]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(600):
        worst = 0
        for prompt, reply in lessons:
            logits = model(torch.cat([prompt, reply[:, :-1]], 1), logits_to_keep=reply.shape[1]).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, reply[0], reduction="none")
            losses.mean().backward()
            worst = max(worst, losses.max().item())
        if worst < 0.3:
            model.save_pretrained(folder)
            return folder
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the model has not learned its replies")
