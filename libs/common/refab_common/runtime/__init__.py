"""The one runtime that every core runs in: storage, delivery, leadership and requests."""
