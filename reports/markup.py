"""Builds HTML and SVG elements with escaped text and attribute values."""

import re

from markupsafe import Markup, escape


def build_element(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """Children and values are escaped unless they are `Markup`. `a_b_=` writes `a-b=`."""
    attribute_text = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(_round_float(value))}"'
        for key, value in attributes.items()
        if value != ""
    )
    return Markup(f"<{name}{attribute_text}>{''.join(map(escape, children))}</{name}>")


class InlineCodeText(str):
    """A message whose backticks mark commands, rendered as HTML `code`. Not for user input."""

    def __html__(self) -> str:
        return re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(str(self))))


def _round_float(value: str | float) -> str | float:
    return round(value, 1) if isinstance(value, float) else value
