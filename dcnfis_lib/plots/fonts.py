"""Fonts for class names in any script. Matplotlib's own has few, and draws a box for every other character."""

import warnings
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def supply(figure: Figure) -> None:
    """Give each text the installed fonts that its characters need, and spell out any that no font has."""
    lacking = set()
    for text in figure.findobj(Text):
        if not (content := text.get_text()).isascii():
            needed = {character: _family(character) for character in content if not character.isascii()}
            text.set_fontfamily([*text.get_fontfamily(), *sorted({*filter(None, needed.values())})])
            lacking |= {character for character, family in needed.items() if family is None}
    if not lacking:
        return
    warnings.warn(
        "No installed font has some characters of the names, so their codes are drawn. Install Noto.", stacklevel=3
    )
    codes = {ord(character): f"<{ord(character):X}>" for character in lacking}
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if lacking & set("".join(labels := [label.get_text() for label in axis.get_ticklabels()])):
            axis.set_ticks(axis.get_ticklocs(), [label.translate(codes) for label in labels])  # a redraw would undo it
    for text in figure.findobj(Text):
        text.set_text(text.get_text().translate(codes))


@cache
def _family(character: str) -> str | None:
    """The first font that has this character, "" if the default one does, or else None."""
    if font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_char_index(ord(character)):
        return ""
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path)):
        with suppress(RuntimeError, OSError, NotImplementedError):  # a font that FreeType cannot scale
            if (font := font_manager.get_font(path)).get_char_index(ord(character)):
                font_manager.fontManager.addfont(path)
                return font.family_name
    return None
