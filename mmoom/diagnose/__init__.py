"""Find the causes of an error from its text, and give advice."""
