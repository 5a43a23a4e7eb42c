"""What a file may ask for. docs/formats.md explains each limit."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_TENSORS = 1_000_000
MAX_INDEX_BYTES = 192 * MIB  # a pickle, once inflated, or a zip's directory
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_SETTINGS_BYTES = 16 * MIB
MAX_NAME_BYTES = 256 * MIB  # all the names of a file together
MAX_OBJECTS = 10_000_000
MAX_CLASSES = 10_000
MAX_NESTING = 100
MAX_DIMENSIONS = 64
MAX_TENSOR_BYTES = 1 << 56
MAX_RANKS = 65_536

# A file's tensors may outgrow its data by the allowance plus these factors.
EXPANSION_ALLOWANCE_BYTES = 1 * GIB
MAX_EXPANSION = 16
MAX_EXPANSION_WITH_TIES = 1024

# Under `patch`, a smaller file is read as fast by its own library, and its memory does not matter.
MIN_STREAMED_BYTES = 4 * MIB
