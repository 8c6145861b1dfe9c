from tests.support.browser import page  # noqa: F401
