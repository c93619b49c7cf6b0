"""Real conversations of an airline's and a shop's agents, under their business rules."""
