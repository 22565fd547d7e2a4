"""How a judge starts its runners and talks to them."""
