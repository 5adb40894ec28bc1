"""Writes a Llama checkpoint with a byte-level tokenizer, such as SmolLM2 or the tiny model, as a GGUF or IRPA file."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

_LAYER = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "o_proj": "attn_output"}
_LAYER |= {f"{part}_proj": f"attn_{part}" for part in "qkv"} | {
    f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")
}
_ENDS = {"model.embed_tokens.weight": "token_embd", "model.norm.weight": "output_norm", "lm_head.weight": "output"}


def _read(folder):
    from safetensors.torch import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    config.setdefault("rope_theta", config.get("rope_parameters", {}).get("rope_theta"))
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config, {name: tensor.float() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def write_gguf(folder, path, splitting="smollm"):
    """`splitting` is llama.cpp's name for how the tokenizer splits a text into words."""
    import gguf
    from transformers import AutoTokenizer

    (config, tensors), tokenizer = _read(folder), AutoTokenizer.from_pretrained(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    tokens += [f"<unused{number}>" for number in range(len(tokens), config["vocab_size"])]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(tokens))]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers rotates a head's two halves against each other.
            tensor = tensor.view(-1, 2, config["head_dim"] // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        parts = name.split(".")
        writer.add_tensor(f"{_ENDS.get(name) or f'blk.{parts[2]}.{_LAYER[parts[-2]]}'}.weight", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise(source, kind):
    target = source.with_name(source.name.replace("F32", kind))
    subprocess.run(["llama-quantize", source, target, kind], check=True, capture_output=True)
    return target


def write_irpa(folder, path):
    from amdsharktank.utils.hf import import_hf_dataset
    from safetensors.torch import save_file

    config, tensors = _read(folder)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}))
        save_file(tensors, Path(scratch, "model.safetensors"))
        import_hf_dataset(Path(scratch, "config.json"), [Path(scratch, "model.safetensors")], output_irpa_file=path)
    return path


if __name__ == "__main__":
    (write_gguf if sys.argv[2].endswith(".gguf") else write_irpa)(sys.argv[1], Path(sys.argv[2]))
