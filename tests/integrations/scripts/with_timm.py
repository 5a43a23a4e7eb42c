import sys

import timm
import torch

torch.manual_seed(0)
# For one channel, timm sums the first layer's saved weights before it loads them.
grey = timm.create_model(sys.argv[1], pretrained=True, in_chans=1, num_classes=5).eval()
local = timm.create_model(sys.argv[1], checkpoint_path=sys.argv[2]).eval()
images = torch.randn(2, 3, 64, 64)
results = {"grey": grey(images[:, :1]), "local": local(images)}
torch.save({**results, "models": [grey.state_dict(), local.state_dict()]}, sys.argv[-1])
