"""What depends on a text's language and not on its script: the language's code, and how its letters lose their case."""

import functools

from lm.system.errors import UserError

_WITH_DOTLESS_I = ("tr", "az")  # as in Unicode's SpecialCasing.txt


@functools.cache
def language_code(tag: str) -> str:
    """Returns the language of a tag such as de, de-CH or deu_Latn, by its shortest code."""
    if tag == "en":  # The library takes a moment to load.
        return tag
    import langcodes

    code = langcodes.Language.get(tag).language if langcodes.tag_is_valid(tag) else None
    if code is None:
        raise UserError(f"{tag!r} is not the code of a language; give one such as en, de, tr or zh")
    return code


def own_lower_case(language: str) -> dict[str, str]:
    """Returns the capitals that `str.lower` gets wrong, each with its small letter. It gives \u0130 two dots."""
    return {"\u0130": "i"} | ({"I": "\u0131"} if language_code(language) in _WITH_DOTLESS_I else {})
