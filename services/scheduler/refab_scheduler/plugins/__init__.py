"""The built-in plugins. From Refab they import only `refab.plugins` and each other, as any plugin package would."""
