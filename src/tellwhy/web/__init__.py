"""The viewer: its pages, who may see them, and the server."""
