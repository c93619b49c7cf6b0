"""The journal, in the forms that other systems take: spans, log lines and metrics."""
