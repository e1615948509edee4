"""A causal language model with a LoRA adapter, and a text file cut into passages for it."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def with_adapter(checkpoint, rank):
    # GPT-2 stores its weights transposed. For most other models, leave out fan_in_fan_out.
    adapter = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint), adapter)


def passages(checkpoint, path, context):
    """The last tenth of the text is for validation, so that no passage of it is trained on."""
    text = Path(path or Path(__file__).with_name("forecasts.txt")).read_text(encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * context:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs {2 * context}. Lower data.context.")
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, context, context)]
    held_out = max(1, len(samples) // 10)
    return {"train": samples[:-held_out], "val": samples[-held_out:], "tokenizer": tokenizer}
