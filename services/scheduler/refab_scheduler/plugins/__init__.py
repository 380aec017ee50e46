"""The built-in plugins. They use only `refab.plugins`, as any other package would."""
