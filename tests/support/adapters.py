"""Builds LoRA adapters for the tiny model."""

from support import tiny


def build_adapter(model, folder, *, seed, trained=True, **settings):
    """Returns the folder of the same model with the adapter merged in."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(task_type="CAUSAL_LM", **{"r": 4, "target_modules": ["q_proj", "v_proj"]} | settings)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad and trained:
            parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    merged = tiny.copy(model, folder.parent.parent / "merged" / folder.name)
    adapted.merge_and_unload().save_pretrained(merged)
    return merged
