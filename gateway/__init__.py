"""A reverse proxy between the eras of the Model Context Protocol."""

__version__ = "0.1.0"
