"""Find personal data and keys in a text, and put placeholders in their place."""
