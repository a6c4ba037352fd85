"""The stated limits. Each is far above real use, and there to refuse a mistake quickly."""

MAX_NAME_LENGTH = 1024
MAX_MESSAGE_LENGTH = 1 << 16
MAX_RANK = 32
MAX_NESTING = 64
MAX_LENGTH = 2**60
MAX_ATTRS_BYTES = 16 << 20
MAX_CHUNK_BYTES = 256 << 20
MAX_TILES = 1 << 20
MAX_ROW_BYTES = 4 << 30
