"""An inference script, which knows nothing of msprobe."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).eval()
tokens = model.generate(torch.randint(3, 64, (1, 5)), do_sample=True, min_new_tokens=4, max_new_tokens=4)
sys.stdout.write(f"RESULT {tokens.tolist()}\n")
