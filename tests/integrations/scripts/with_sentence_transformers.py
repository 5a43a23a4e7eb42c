import sys

import torch
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(sys.argv[1], device="cpu")
embeddings = model.encode(["A first sentence.", "And a second one."], convert_to_tensor=True)
torch.save({"embeddings": embeddings, "model": model.state_dict()}, sys.argv[-1])
