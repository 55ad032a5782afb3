"""From the text of an error to its causes, and what to do about them."""
