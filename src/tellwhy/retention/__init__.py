"""Take out of the journal what must not stay, in such a way that its chains still verify."""
