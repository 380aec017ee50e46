"""HTML and SVG as a tree, so that users' names can only ever be text."""

from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str | None, **attributes: str | float) -> Element:
    """`class_` and `text_anchor` stand for `class` and `text-anchor`."""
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
    """A class of the style sheet."""
    return f"c{number % 16}"


def legend(entries: dict[str, str]) -> Element:
    """From each name to its class."""
    return tag("ul", *(tag("li", tag("i", class_=style), name) for name, style in entries.items()), class_="legend")
