"""Find PII and secrets in a text, and put placeholders in their place."""
