"""Decides what runs together and what waits in between. It sees only numbers, so that plans can be cached."""
