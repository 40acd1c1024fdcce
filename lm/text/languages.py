"""Normalises language codes, and gives the lower-casing rules that depend on the language."""

import functools

from lm.system.errors import UserError

_WITH_DOTLESS_I = ("tr", "az")  # as in Unicode's SpecialCasing.txt


@functools.cache
def language_code(tag: str) -> str:
    """Returns the shortest code for the language of a tag such as de, de-CH or deu_Latn."""
    if tag == "en":  # The default language skips the slow import of langcodes.
        return tag
    import langcodes

    code = langcodes.Language.get(tag).language if langcodes.tag_is_valid(tag) else None
    if code is None:
        raise UserError(f"{tag!r} is not the code of a language; give one such as en, de, tr or zh")
    return code


def own_lower_case(language: str) -> dict[str, str]:
    """Maps each capital that `str.lower` gets wrong in this language to its lower-case letter.

    In every language that includes the dotted capital I, to which `str.lower` adds a second, combining dot.
    """
    return {"\u0130": "i"} | ({"I": "\u0131"} if language_code(language) in _WITH_DOTLESS_I else {})
