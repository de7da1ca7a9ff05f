from qa.support.stored import cache  # noqa: F401
