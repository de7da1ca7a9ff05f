"""Kinds of operator that bring their own back ends and fusion, so that a member only says what is special to it."""
