"""The built-in networks, wrappers that give any network one interface, and weight loading."""
