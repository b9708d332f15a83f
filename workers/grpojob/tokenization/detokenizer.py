"""Table-based decoding for byte-level BPE vocabularies."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


class ByteLevelDetokenizer:
    """Decodes token ids by looking up each token's bytes. The text equals that of the tokenizer's `decode`.

    Completions are decoded on the driver's event loop. There, the `tokenizers` library's `decode`, `decode_batch` and
    `DecodeStream` each take at least four times the CPU time of this lookup (see docs/performance.md).
    """

    def __init__(self, backend_tokenizer: Any) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}

        def get_token_bytes(token_id: int) -> bytes:
            token: str = backend_tokenizer.id_to_token(token_id) or ""
            if byte_by_character.keys() >= set(token):
                return bytes(map(byte_by_character.__getitem__, token))
            return token.encode()  # an added token, which is not in the byte alphabet

        # The last entry is empty, and ids outside the vocabulary are clipped to it.
        table_size = max(backend_tokenizer.get_vocab().values()) + 2
        self._table = np.array([get_token_bytes(token_id) for token_id in range(table_size)], object)
        added_tokens = backend_tokenizer.get_added_tokens_decoder()
        self._table_without_special = self._table.copy()
        self._table_without_special[[token_id for token_id, token in added_tokens.items() if token.special]] = b""

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self | None:
        """Build the table, or return None if `tokenizer` overrides decoding or is not byte-level.

        Only in a byte-level vocabulary are a token's bytes independent of its position in the sequence.
        """
        from tokenizers.decoders import ByteLevel
        from transformers import PreTrainedTokenizerFast

        inherits_decode = all(
            getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name) for name in ("decode", "_decode")
        )
        if inherits_decode and isinstance(tokenizer.decoder, ByteLevel):
            return cls(tokenizer.backend_tokenizer)
        return None

    def decode(self, tokens: NDArray[Any] | list[int], *, keep_special_tokens: bool) -> str:
        """Decode `tokens`, with U+FFFD in place of invalid UTF-8."""
        table = self._table if keep_special_tokens else self._table_without_special
        return b"".join(table.take(tokens, mode="clip").tolist()).decode(errors="replace")
