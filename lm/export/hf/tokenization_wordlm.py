"""A wordlm tokenizer for Hugging Face's transformers. It adds one decoding rule that tokenizer.json cannot express."""

from typing import Any

import transformers


class PreTrainedTokenizerFast(transformers.PreTrainedTokenizerFast):
    """Keeps the space before the first word when it decodes ids that continue a line.

    A pipeline appends that text to its prompt, so the space is needed. Ids that begin with <eos> start a new line, and
    get no space. `word_start` in the configuration is the prefix of a token that follows a space.

    The class has its base class's name, so that one `tokenizer_class` works with and without `trust_remote_code`.
    """

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **kwargs: Any) -> str:
        text = super()._decode(token_ids, skip_special_tokens=skip_special_tokens, **kwargs)
        word_start = self.init_kwargs.get("word_start")
        if word_start is None or not text or not isinstance(token_ids, list):
            return text
        skipped = (self.unk_token_id, self.pad_token_id) if skip_special_tokens else ()
        first = next(index for index in token_ids if index not in skipped)
        starts_word = str(self.convert_ids_to_tokens(first)).startswith(word_start) or first == self.unk_token_id
        return f" {text}" if starts_word and first not in (self.eos_token_id, self.pad_token_id) else text
