"""From bytes to arrays. There are no operators here."""
