"""A graph as text and as a drawing."""
