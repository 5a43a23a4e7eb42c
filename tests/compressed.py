"""What the compressed-tensors package makes of a weight."""

import pytest
import torch

SCHEMES = {
    "fp8": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "fp8-block": {
        "type": "float",
        "num_bits": 8,
        "strategy": "block",
        "block_structure": [128, 128],
    },
    "w8a16": {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 128},
    "w4a16": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
}


def package_quantized(weight, scheme, decompress=False):
    """The tensors of a linear layer by their own names, or the weight that they stand for."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(**SCHEMES[scheme], symmetric=True)
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
    groups = padded.reshape(len(padded) // rows, rows, -1, columns)
    scale, _ = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments)
    compressor = BaseCompressor.get_value_from_registry(
        "float-quantized" if arguments.type == "float" else "pack-quantized"
    )
    settings = QuantizationScheme(targets=["Linear"], weights=arguments)
    tensors = compressor.compress({"weight": weight, "weight_scale": scale}, settings)
    return compressor.decompress(tensors, settings)["weight"] if decompress else tensors
