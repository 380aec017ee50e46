"""Helpers for the operating system and for asyncio that know nothing about scheduling."""
