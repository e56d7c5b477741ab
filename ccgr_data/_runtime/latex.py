"""Any text as LaTeX that needs no packages, and that pdflatex takes where its fonts allow."""

import re
import unicodedata
from collections.abc import Iterator


def _commands(characters: str, names: str, form: str) -> dict[str, str]:
    return {one: form % name for one, name in zip(characters, names.split(), strict=True)}


# ruff: noqa: RUF001  (the look-alike characters are the point)
_SYMBOLS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    # `[` and `*` would be read as options of the `\\` that ends the row before.
    | {character: f"{{{character}}}" for character in "[]*"}
    | _commands("\\~^<>|", "backslash asciitilde asciicircum less greater bar", r"\text%s{}")
    | _commands("–—‘’", "endash emdash quoteleft quoteright", r"\text%s{}")
    | _commands("“”", "quotedblleft quotedblright", r"\text%s{}")
    | _commands("ßæÆœŒøØłŁı…", "ss ae AE oe OE o O l L i dots", r"\%s{}")
    | _commands(
        "αβγδεϵζηθικλμµνξπρσςτυφϕχψωΓΔΘΛΞΠΣΥΦΨΩ",
        "alpha beta gamma delta varepsilon epsilon zeta eta theta iota kappa lambda mu mu nu xi pi "
        "rho sigma varsigma tau upsilon varphi phi chi psi omega Gamma Delta Theta Lambda Xi Pi "
        "Sigma Upsilon Phi Psi Omega",
        r"$\%s$",
    )
    | dict(zip("οΑΒΕΖΗΙΚΜΝΟΡΤΧ", "oABEZHIKMNOPTX", strict=True))
    | _commands(
        "±×÷·≤≥≠≈∞→←↑↓†‡ℓ∆∇√",
        "pm times div cdot leq geq neq approx infty rightarrow leftarrow uparrow downarrow dagger "
        "ddagger ell Delta nabla surd",
        r"$\%s$",
    )
    | _commands("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻°", r"0 1 2 3 4 5 6 7 8 9 + - \circ", "$^{%s}$")
    | _commands("₀₁₂₃₄₅₆₇₈₉", "0 1 2 3 4 5 6 7 8 9", "$_{%s}$")
    | {"−": "$-$"}
)
_ACCENTS = _commands(
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
    "` ' ^ ~ = u . \" r H v d c",
    r"\%s",
)


def escape(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped)


def engine_comment(escaped: str) -> Iterator[str]:
    """A line that names the engines, if the text has characters that pdflatex cannot set."""
    if left := "".join(dict.fromkeys(one for one in escaped if not one.isascii())):
        yield f"% This table needs xelatex or lualatex, and a font that has: {left}"


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return character
