import sys

import torch
from transformers import pipeline

generate = pipeline("text-generation", sys.argv[1], device="cpu")
text = generate("The capital of France is", do_sample=False, max_new_tokens=8)
logits = generate.model(torch.arange(8)[None]).logits
torch.save({"text": text, "logits": logits, "model": generate.model.state_dict()}, sys.argv[-1])
