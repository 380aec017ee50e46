from support.hardware.cards import host  # noqa: F401
