"""Dividing a program into calls of a few regions, so that what repeats is compiled once."""
