"""The cases of jaxcube's own ops."""
