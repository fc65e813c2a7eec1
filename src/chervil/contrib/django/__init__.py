"""Django. An app loads `fixup` by itself when `DJANGO_SETTINGS_MODULE` is set."""
