import sys

import torch
import whisper

model = whisper.load_model(sys.argv[1], device="cpu")
mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(torch.sin(torch.arange(16000) / 9)))
options = whisper.DecodingOptions(language="en", fp16=False, sample_len=4)
decoded = whisper.decode(model, mel, options)
results = {"tokens": decoded.tokens, "features": decoded.audio_features}
torch.save({**results, "model": model.state_dict()}, sys.argv[-1])
