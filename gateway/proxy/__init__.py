"""The way of a call on one route, from the listener through the stages to the server."""
