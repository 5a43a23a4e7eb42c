import sys

import torch
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
tokens = torch.arange(8)[None]
results = {"logits": model(tokens).logits}
merged = model.merge_and_unload()
results.update(merged=merged(tokens).logits, model=merged.state_dict())
torch.save(results, sys.argv[-1])
