"""Builds HTML and SVG as a tree of elements, so that a user's text can never become markup."""

from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str | None, **attributes: str | float) -> Element:
    """Creates an element. The attributes `class_` and `text_anchor` stand for `class` and `text-anchor`."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), value if isinstance(value, str) else f"{round(value, 1):g}")
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def colour(number: int) -> str:
    """Returns the style sheet's class for the colour with this number."""
    return f"c{number % 16}"


def legend(entries: dict[str, str]) -> Element:
    """Creates a chart's legend from each entry's name and the class of its colour."""
    return tag("ul", *(tag("li", tag("i", class_=style), name) for name, style in entries.items()), class_="legend")
