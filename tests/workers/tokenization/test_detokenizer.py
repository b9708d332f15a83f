"""`ByteLevelDetokenizer` against the tokenizer's own `decode`."""

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from grpojob.tokenization.detokenizer import ByteLevelDetokenizer
from tests.utils import tiny_models

TOKENIZER = tiny_models.build_tokenizer()
TOKENIZER.add_tokens(["<tool call>", "é", "  ", "日本"])
DETOKENIZER = ByteLevelDetokenizer.from_tokenizer(TOKENIZER)


@given(st.lists(st.integers(0, tiny_models.VOCAB_SIZE) | st.integers(256, 263)), st.booleans())
def test_decode_matches_tokenizer_for_invalid_utf8_added_tokens_and_unknown_ids(tokens, keep_special_tokens):
    expected = TOKENIZER.decode(tokens, skip_special_tokens=not keep_special_tokens, clean_up_tokenization_spaces=False)
    assert DETOKENIZER.decode(tokens, keep_special_tokens=keep_special_tokens) == expected


def test_no_table_is_built_for_a_vocabulary_that_is_not_byte_level():
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Metaspace()
    assert ByteLevelDetokenizer.from_tokenizer(tokenizer) is None
