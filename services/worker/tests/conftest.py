from support.cards import host  # noqa: F401
